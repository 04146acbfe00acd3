"""Loaders of the benchmarks' own file formats. Each takes the gold `path` and the `image_directory`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterlens.datasets.labeled_tables import (
    CHOICE_LETTERS,
    EvaluationItem,
    format_multiple_choice,
    load_labeled_table,
)
from counterlens.datasets.tables import read_json, read_rows
from counterlens.errors import InputError
from counterlens.runtime.files import read_text

_POPE_SPLITS = ("adversarial", "random", "popular")  # in the order in which LLaVA numbers them


def load_gqa_ood(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load the head and tail files in the directory `path`."""
    for split in ("head", "tail"):
        files = sorted(path.glob(f"ood_*{split}.json"))
        if len(files) != 1:
            raise InputError(f"{path}: give the directory that holds one ood_*_head.json and one ood_*_tail.json")
        yield from (replace(item, category=split) for item in load_labeled_table(files[0], image_directory))


def load_textvqa(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load the official file, or a list of rows with `gold_answers`."""
    document = read_json(path)
    for index, row in enumerate(document["data"] if isinstance(document, dict) else document):
        image_id = row.get("image_id") or Path(row["image"]).stem
        gold = tuple(row.get("answers") or row["gold_answers"])
        images = (image_directory / f"{image_id}.jpg",)
        yield EvaluationItem(str(row.get("question_id", index)), images, row["question"], gold, alias=image_id)


def load_vqa_cp(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load the annotations file `path`, and the questions file beside it."""
    question_rows = read_json(path.with_name(path.name.replace("annotations", "questions")))
    questions = {row["question_id"]: row["question"] for row in question_rows}
    for row in read_json(path):
        image = image_directory / row["coco_split"] / f"COCO_{row['coco_split']}_{row['image_id']:012}.jpg"
        gold = tuple(answer["answer"] for answer in row["answers"])
        yield EvaluationItem(str(row["question_id"]), (image,), questions[row["question_id"]], gold, row["answer_type"])


def load_pope(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load one split's file, or the directory of all three."""
    for file in sorted(path.glob("*pope*.json*")) if path.is_dir() else [path]:
        split = next((name for name in _POPE_SPLITS if name in file.name), _POPE_SPLITS[0])
        for row_number, row in enumerate(read_rows(file), 1):
            llava_id = str(10**7 * _POPE_SPLITS.index(split) + row_number)
            item_id = llava_id if path.is_dir() else str(row["question_id"])
            images = (image_directory / row["image"],)
            yield EvaluationItem(item_id, images, row["text"], (row["label"],), split, alias=llava_id)


def load_mme(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load the directory `path`, which has one text file for each task."""
    for file in sorted(path.glob("*.txt")):
        task_directory = image_directory / file.stem
        if (task_directory / "images").is_dir():
            task_directory /= "images"
        for index, line in enumerate(filter(None, read_text(file).split("\n"))):
            image_name, question, label, *_ = line.split("\t")
            group_id = f"{file.stem}/{image_name}"
            images = (task_directory / image_name,)
            yield EvaluationItem(
                f"{group_id}#{index}", images, question, (label.strip(),), file.stem, group_id, alias=group_id
            )


def load_seed(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load the official file's image questions, or rows of question_id and gt_answer, which serve only `score`."""
    rows = read_rows(path)
    rows_by_id = {str(row["question_id"]): row for row in rows[0].get("questions", rows)}  # some ids repeat
    for item_id, row in rows_by_id.items():
        if "gt_answer" in row:
            yield EvaluationItem(item_id, (), "", (row["gt_answer"],), "video" if item_id.startswith("v") else "image")
        elif row["data_type"] == "image":
            question = format_multiple_choice(row["question"], [row[f"choice_{letter}"] for letter in "abcd"])
            yield EvaluationItem(item_id, (image_directory / row["data_id"],), question, (row["answer"],), "image")


def load_scienceqa(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load the test split of problems.json, or LLaVA's conversations."""
    document = read_json(path)
    rows_by_id = document if isinstance(document, dict) else {row["id"]: row for row in document}
    for item_id, row in rows_by_id.items():
        if "conversations" in row:
            prompt, answer = (turn["value"] for turn in row["conversations"])
            question = format_multiple_choice(prompt.replace("<image>", "").strip(), [])
            image_name = row.get("image")
        elif row["split"] == "test":
            question = format_multiple_choice(f"{row['hint']}\n{row['question']}".strip(), row["choices"])
            answer = CHOICE_LETTERS[row["answer"]]
            image_name = row["image"] and f"{item_id}/{row['image']}"
        else:
            continue
        images = (image_directory / image_name,) if image_name else ()
        yield EvaluationItem(
            item_id, images, question, (answer,), "image" if images else "text", is_text_only=not images
        )


def get_hallusionbench_id(row: Mapping[str, Any]) -> str:
    """Return the composite id of a HallusionBench `row`."""
    return "/".join(str(row[name]) for name in ("category", "subcategory", "set_id", "figure_id", "question_id"))


def load_hallusionbench(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load HallusionBench.json. Some of its questions have no image."""
    for row in read_json(path):
        set_id = f"{row['category']}/{row['subcategory']}/{row['set_id']}"
        images = (image_directory / row["filename"],) if row["filename"] else ()
        yield EvaluationItem(
            id=get_hallusionbench_id(row),
            images=images,
            question=row["question"],
            gold=("yes" if row["gt_answer"] == "1" else "no",),
            category=row["category"],
            group_id=f"{set_id}/{row['question_id']}",
            is_text_only=not images,
            metadata={"figure": f"{set_id}/{row['figure_id']}" if images else ""},
        )


def load_mm_vet(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load mm-vet.json."""
    for item_id, row in read_json(path).items():
        yield EvaluationItem(item_id, (image_directory / row["imagename"],), row["question"], (row["answer"],))


def load_llava_bench(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load questions.jsonl, with answers_gpt4.jsonl and context.jsonl beside it."""
    references = {row["question_id"]: row["text"] for row in read_rows(path.with_name("answers_gpt4.jsonl"))}
    captions = {row["image"]: row["caption"] for row in read_rows(path.with_name("context.jsonl"))}
    for row in read_rows(path):
        yield EvaluationItem(
            id=str(row["question_id"]),
            images=(image_directory / row["image"],),
            question=row["text"],
            gold=(references[row["question_id"]],),
            category=row["category"],
            metadata={"context": captions[row["image"]]},
        )


def load_mmhal(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load MMHal-Bench's answer template. Ids are row numbers."""
    for row_number, row in enumerate(read_json(path), 1):
        yield EvaluationItem(
            id=str(row_number),
            images=(image_directory / row["image_src"].rpartition("/")[2],),
            question=row["question"],
            gold=(row["gt_answer"],),
            category=row["question_type"],
            metadata={"context": ", ".join(row["image_content"])},
        )


def load_bingo(path: Path, image_directory: Path) -> Iterator[EvaluationItem]:
    """Load Bingo's annotation.jsonl. Ids are row numbers."""
    for row_number, row in enumerate(read_rows(path), 1):
        image_name = row["path"].lstrip("/")
        yield EvaluationItem(
            id=str(row_number),
            images=(image_directory / image_name,),
            question=row["question"],
            gold=(row.get("ground truth", "see the image"),),
            category=image_name.partition("/")[0],
        )


def normalize_question(text: str) -> str:
    """Return the first line of `text` without punctuation or instructions, to match it in an answers file."""
    return re.sub(r"\W+", "", text.lower().partition("\n")[0].partition("please answer")[0])
