"""GQA's scene graphs, questions and programs (Hudson and Manning, 2019), and Visual Genome's graphs."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from counterlens.datasets.photos import AnnotatedImage
from counterlens.errors import ProgramError
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.programs.inflection import is_countable, is_plural
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.programs.schema import ANY_OBJECT_NAME, SIGNATURES, Program, Step, validate_program

_OBJECT_IDS = re.compile(r"\s*\([\d,\s-]+\)")


def read_gqa_images(graphs: Mapping[str, Any], image_directory: Path) -> list[AnnotatedImage]:
    """Convert GQA's scene `graphs`, whose keys name JPEG files in `image_directory`."""
    return [
        AnnotatedImage(name, parse_gqa_graph(graph), partial(ImageInput.read, image_directory / f"{name}.jpg"))
        for name, graph in graphs.items()
    ]


def parse_gqa_graph(graph: Mapping[str, Any]) -> SceneGraph:
    """Convert one `graph` in GQA's format."""
    size = graph["width"], graph["height"]
    objects = graph["objects"]
    entities = [
        Entity(
            id=object_id,
            name=instance["name"],
            attributes=tuple(dict.fromkeys(instance.get("attributes", ()))),
            box=Box.from_pixels(instance["x"], instance["y"], instance["w"], instance["h"], size),
            is_countable=is_countable(instance["name"]) and not is_plural(instance["name"]),
        )
        for object_id, instance in objects.items()
    ]
    relations = [
        Triple(object_id, relation["name"], relation["object"])
        for object_id, instance in objects.items()
        for relation in instance.get("relations", ())
    ]
    scene_attributes = tuple(graph[key] for key in ("weather", "location") if graph.get(key))
    return SceneGraph(entities=tuple(entities), relations=tuple(relations), attributes=scene_attributes)


def convert_visual_genome_scene(scene: Mapping[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """Convert a Visual Genome `scene` to GQA's format, which also holds the image's `size`."""
    objects = {
        str(instance["object_id"]): {**instance, "name": instance["names"][0].strip().lower(), "relations": []}
        for instance in scene["objects"]
    }
    for relationship in scene["relationships"]:
        if subject := objects.get(str(relationship["subject_id"])):
            subject["relations"].append(
                {"name": relationship["predicate"].lower(), "object": str(relationship["object_id"])}
            )
    return {"width": size[0], "height": size[1], "objects": objects}


def get_function_name(operation: str) -> str:
    """Return the function for a GQA `operation`: Filter for "filter color", Find for "select"."""
    name = operation.split()[0]
    return "Find" if name == "select" else name.capitalize()


def get_function_arities(operations: Sequence[str]) -> list[tuple[str, int]]:
    """Return the function and argument count of each of `operations`, for sources that omit the arguments."""
    functions = [get_function_name(operation) for operation in operations]
    arities = []
    for index, (function, operation) in enumerate(zip(functions, operations, strict=True)):
        signatures = [signature.args for signature in SIGNATURES.get(function, [])] or [()]
        if operation.endswith(" rel"):
            signatures = [args for args in signatures if "role" in args] or signatures
        elif function == "Choose" and functions[:index].count("Find") == 2:
            signatures = [("comparative",)]
        arities.append((function, len(signatures[0])))
    return arities


def parse_gqa_program(question: Mapping[str, Any]) -> Program:
    """Convert the `semantic` field of a GQA `question` to a program."""
    try:
        return validate_program(_parse_step(step, question["question"].lower()) for step in question["semantic"])
    except ProgramError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise ProgramError(f"not a GQA program: {error!r}") from error


def _parse_step(step: Mapping[str, Any], question: str) -> Step:
    function = get_function_name(step["operation"])
    qualifier = step["operation"].partition(" ")[2]
    argument = re.sub(r"not\((.*)\)", r"not \1", _OBJECT_IDS.sub("", step["argument"])).strip()
    if function == "Relate" or qualifier == "rel":
        name, relation, role = argument.split(",")
        relations = _split_options(relation, question)
        args = [ANY_OBJECT_NAME if name == "_" else name, *relations, "object" if role == "o" else "subject"]
    elif function in ("Exist", "And", "Or", "Common"):
        args = []
    elif function == "Find" and argument == "this":
        args = [ANY_OBJECT_NAME]
    else:
        args = _split_options(argument or qualifier, question)
    return Step(function=function, args=tuple(args), inputs=step["dependencies"])


def _split_options(text: str, question: str) -> list[str]:
    """Return the options in `text` in their order in `question`. GQA's own order is arbitrary."""
    return sorted(text.split("|"), key=lambda option: question.find(option.removesuffix(" of")))
