"""Checks that a rationale is about the question's image, and holds what the program needs."""

import re
from dataclasses import dataclass

from counterlens.agents.question_context import QuestionContext
from counterlens.errors import ProgramError
from counterlens.execution.scene_graph_backend import execute_program
from counterlens.programs.inflection import singularize
from counterlens.programs.scene_json import parse_scene_graph
from counterlens.programs.schema import TEXT_FUNCTIONS, get_entity_names, get_function_names


@dataclass(frozen=True)
class ValidationResult:
    """The `problem` of a rationale, which is "" if it passed, and the `answer` that its scene graph gives."""

    problem: str = ""
    answer: str | None = None


def validate_rationale(rationale: str, kind: str, question: QuestionContext) -> ValidationResult:
    """Check `rationale`, of `kind`, against the program and the examples of `question`."""
    if leaked_names := _find_leaked_names(rationale, question):
        return ValidationResult(f"it describes an example's {leaked_names[0]}")
    if kind != "scene-graph":
        return ValidationResult("" if rationale.strip() else "it was empty")
    graph = parse_scene_graph(rationale)
    if not graph.entities:
        return ValidationResult("the scene graph has no objects")
    if not question.program or TEXT_FUNCTIONS & set(get_function_names(question.program)):
        return ValidationResult()
    try:
        return ValidationResult(answer=execute_program(question.program, graph))
    except ProgramError as error:
        return ValidationResult(str(error))


def _find_leaked_names(rationale: str, question: QuestionContext) -> list[str]:
    """Return what `rationale` repeats from the examples: their objects that the question lacks, or their knowledge."""
    rationale_text = _normalize_words(rationale)
    question_text = _normalize_words(question.question)
    leaked = []
    for example in question.examples:
        for text in (*get_entity_names(example.example.program), example.example.knowledge):
            words = _normalize_words(text)
            if words.strip() and words in rationale_text and words not in question_text:
                leaked.append(text)
    return leaked


def _normalize_words(text: str) -> str:
    return f" {' '.join(map(singularize, re.findall(r'\w+', text.lower())))} "
