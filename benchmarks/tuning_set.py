"""Writes the questions that the shipped profiles and tool constants are fitted on, from GQA's validation split.

    python -m benchmarks.tuning_set DATA/gqa-val DATA/coco-panoptic OUTPUT_DIRECTORY

GQA's own questions hold few yes-or-no questions, no counts and no edited images. So more are generated from the scene
graphs of the same images, and from copies in which an object is inpainted or a background region is recolored.
Counts and choices of five come from the COCO images that `everyday_questions` does not score.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from benchmarks.edited_images import generate_edits
from benchmarks.everyday_questions import TUNING_IMAGE_COUNT, generate_questions, read_source
from counterlens.datasets.sources import read_annotated_images
from counterlens.errors import ProgramError
from counterlens.execution.scene_graph_backend import execute_program
from counterlens.programs.ontology import are_compatible_nouns, is_kind_of, is_known_word
from counterlens.programs.schema import append_conjunction, append_step, join_branches, start_program, validate_program
from counterlens.synthesis.questions.templates import generate_question

IMAGE_COUNT = 130
QUESTIONS_PER_ANSWER = 16  # for each question form and each of its answers
EDIT_COUNTS = {"removal": 30, "recoloring": 20}
EVERYDAY_SAMPLE_COUNT = 3
SIDES = ("left", "right")
DIRECTIONS = ("to the left of", "to the right of")


def select_images(directory, image_count=IMAGE_COUNT):
    """Return the annotated images with the most questions, and those questions."""
    questions = json.loads((directory / "scene_questions.json").read_text())
    counts = Counter(row["imageId"] for row in questions.values())
    names = set(sorted(counts, key=lambda name: (-counts[name], name))[:image_count])
    images = [image for image in read_annotated_images(directory / "val_sceneGraphs.json") if image.name in names]
    return images, {key: row for key, row in questions.items() if row["imageId"] in names}


def get_unique_entities(graph):
    """Return the visible entities that are the only ones of their class."""
    return [
        entity
        for entity in graph.entities
        if entity.box.area > 0.004
        and is_known_word(entity.name)
        and not is_kind_of(entity.name, "body part")
        and len(graph.find_entities(entity.name)) == 1
    ]


def get_absent_names(image, images):
    """Return the classes that `image` lacks, but that occur with its classes in `images`. Others would be too easy."""
    present_names = {entity.name for entity in get_unique_entities(image.graph)}
    related_names = set()
    for other in images:
        other_names = {entity.name for entity in get_unique_entities(other.graph)}
        if other_names & present_names:
            related_names |= other_names
    all_names = [entity.name for entity in image.graph.entities]
    return sorted(name for name in related_names if not any(are_compatible_nouns(name, other) for other in all_names))


def sample_programs(graph, absent_names, rng):
    """Return one program of each form about `graph`."""
    first, second = rng.sample(get_unique_entities(graph), 2)
    find_first, find_second = start_program(first.name), start_program(second.name)
    find_absent = [start_program(name) for name in rng.sample(absent_names, 2)]
    colors = [color for entity in graph.entities for color in entity.get_values("color")] or ["red"]
    color = rng.choice(rng.choice([first.get_values("color") or colors, colors]))
    quality = rng.choice([value for value in first.attributes if value not in colors] or [color])
    exists = [
        append_step(rng.choice(pair), "Exist") for pair in zip((find_first, find_second), find_absent, strict=True)
    ]
    related = append_step(find_second, "Relate", first.name, rng.choice(DIRECTIONS), "subject")
    return {
        "color": append_step(find_first, "Verify", color),
        "two values": append_conjunction(find_first, *rng.sample([color, quality], 2)) if quality != color else (),
        "which color": append_step(find_first, "Choose", *rng.sample([color, rng.choice(colors)], 2)),
        "which side": append_step(find_first, "Query", "hposition"),
        "which direction": append_step(find_second, "Choose", first.name, *rng.sample(DIRECTIONS, 2), "subject"),
        "side": append_step(find_first, "Verify", rng.choice(SIDES)),
        "direction": append_step(find_first, "Verify", second.name, rng.choice(DIRECTIONS), "object"),
        "exists in direction": append_step(related, "Exist"),
        "same": join_branches(find_first, find_second, "Same", rng.choice(["color", "material"])),
        "exists": exists[0],
        "either": join_branches(*exists, "Or"),
        "both": join_branches(*exists, "And"),
    }


def generate_closed_questions(images):
    """Yield (form, image, question, answer), with each form's answers balanced."""
    rng = random.Random(0)
    answer_counts = Counter()
    used_forms = set()
    images = [image for image in images if len(get_unique_entities(image.graph)) > 1]
    absent_names = {image.name: get_absent_names(image, images) for image in images}
    for image in rng.choices(images, k=60 * QUESTIONS_PER_ANSWER):
        if len(absent_names[image.name]) < 2:
            continue
        for form, program in sample_programs(image.graph, absent_names[image.name], rng).items():
            try:
                answer = execute_program(validate_program(program), image.graph, strict=True)
            except ProgramError:
                continue
            options = program[-1].args
            key = form, answer if answer in ("yes", "no", *SIDES) else options.index(answer)
            is_new = (image.name, form) not in used_forms and len(set(options)) == len(options)
            if is_new and answer_counts[key] < QUESTIONS_PER_ANSWER:
                answer_counts[key] += 1
                used_forms.add((image.name, form))
                yield form, image, generate_question(program, rng), answer


def generate_everyday_questions(source):
    """Yield (id, image path, question, answer) for counts and choices, which need COCO's exhaustive annotations."""
    images, all_names = read_source(source)
    for image in images[-TUNING_IMAGE_COUNT:]:
        questions = {}
        for seed in range(EVERYDAY_SAMPLE_COUNT):
            for kind, question, answer in generate_questions(image.graph, all_names, random.Random(seed)):
                if kind in ("count", "choice"):
                    questions[question] = str(answer)
        for index, (question, answer) in enumerate(questions.items()):
            yield f"everyday {index} {image.name}", Path(image.load_image().name).resolve(), question, answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("coco_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir()
    image_directory = arguments.directory.resolve() / "images"
    images, questions = select_images(arguments.directory)

    rows = [
        (key, image_directory / f"{row['imageId']}.jpg", row["question"], row["answer"])
        for key, row in questions.items()
    ]
    for form, image, question, answer in generate_closed_questions(images):
        rows.append((f"{form} {image.name}", image_directory / f"{image.name}.jpg", question, answer))
    rows += generate_everyday_questions(arguments.coco_directory)
    edit_counts = Counter()
    rng = random.Random(0)
    for image in images:
        kinds = [kind for kind, count in EDIT_COUNTS.items() if edit_counts[kind] < count]
        for edit in generate_edits(image, kinds, rng):
            edit_counts[edit.kind] += 1
            name = f"{edit.kind}-{image.name}"
            edit.image.save(arguments.output_directory / f"{name}.jpg", quality=92)
            rows.append(
                (f"{name} original", image_directory / f"{image.name}.jpg", edit.question, edit.original_answer)
            )
            rows.append((f"{name} edited", f"{name}.jpg", edit.question, edit.edited_answer))
    with (arguments.output_directory / "questions.jsonl").open("w") as file:
        for key, image, question, answer in rows:
            print(json.dumps({"id": key, "image": str(image), "question": question, "answer": answer}), file=file)


if __name__ == "__main__":
    main()
