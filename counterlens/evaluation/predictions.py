"""From a result to the text that a scorer compares with the gold answers."""

from collections.abc import Mapping
from typing import Any

from counterlens.agents.planner.question_parser import parse_question
from counterlens.datasets.labeled_tables import CHOICE_LETTERS, EvaluationItem
from counterlens.datasets.values import format_value
from counterlens.evaluation.metrics import parse_choice_letter, score_exact_match, score_normalized_match

_ABSENT_ANSWERS = {"none", "nothing", "null", "n/a", "absent", "unanswerable"}  # gold that a null value matches


def get_prediction(item: EvaluationItem, result: Mapping[str, Any]) -> str:
    """Return the `value` of `result` as text, or its `answer` if it has no `value`. A null value gives "".

    A choice is returned in the form of the gold of `item`: as its letter, or as its text.
    """
    answer = result.get("answer") or ""
    prediction = format_value(result["value"], answer) if "value" in result else answer
    if not prediction or result.get("abstained"):
        return ""
    if item.choices:
        options = dict(zip(CHOICE_LETTERS, item.choices, strict=False))
        if score_normalized_match(prediction, item.choices):
            return prediction
        return options.get(parse_choice_letter(prediction) or "", prediction)
    if "value" in result and len(item.gold[0]) == 1:
        question = parse_question(item.question)
        options = dict(zip(question.choice_labels, question.choices, strict=False))
        if item.gold[0].isalpha() and item.gold[0].upper() in options:
            return _find_option_letter(prediction, answer, options) or answer
    return prediction


def is_correctly_absent(item: EvaluationItem, result: Mapping[str, Any]) -> bool:
    """Return whether `result` says that the subject of the question is absent, and the gold of `item` agrees."""
    is_absent = "value" in result and result["value"] is None and not result.get("abstained")
    return is_absent and any(text.lower().removesuffix(".") in _ABSENT_ANSWERS for text in item.gold)


def _find_option_letter(value: str, answer: str, options: dict[str, str]) -> str | None:
    """Return the letter of the option whose text is `value`. Among equal options, `answer` decides."""
    for scorer in (score_exact_match, score_normalized_match):
        if letters := [letter for letter, text in options.items() if scorer(value, [text])]:
            stated_letter = parse_choice_letter(answer)
            return stated_letter if stated_letter in letters else letters[0]
    return None
