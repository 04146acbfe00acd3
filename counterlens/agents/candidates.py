"""The kinds of answer that a question allows, and the values that answer texts stand for."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from string import ascii_uppercase
from typing import Any

from counterlens.execution.operators import parse_number
from counterlens.programs.inflection import singularize
from counterlens.programs.ontology import canonicalize_word
from counterlens.programs.schema import Program, ValueType

_LEADING_BOOLEAN = re.compile(r"\W*(yes|no)\s*(?:$|[.,;:!*)—-])", re.IGNORECASE)
_LEADING_LABEL = re.compile(r"\W*(?:(?i:(?:the )?answer(?: is)?):?\W*)?(\w)\s*(?:$|[.):*\n])")
_LEADING_ARTICLE = re.compile(r"^(?:an?|the) ")
_AMOUNT = re.compile(r"[$€£¥]?\s?(-?(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*)(?:\.\d+)?)")


class QuestionType(StrEnum):
    """The kind of answer that a question takes."""

    BOOLEAN = "boolean"
    NUMBER = "number"
    CHOICE = "choice"
    PHRASE = "phrase"  # a word or a few, from an open vocabulary
    TEXT = "text"  # an open-ended request


@dataclass(frozen=True)
class CandidateSet:
    """The answers that a question allows.

    Attributes:
        question_type: Their kind.
        choices: For a choice, the options.
        labels: The letters that the question gave its options, if any.
        is_closed: Whether the answer must be one of `choices`. Options in a sentence may all be wrong.
    """

    question_type: QuestionType
    choices: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    is_closed: bool = False

    def find_choice(self, value: Any) -> str | None:
        """Return the option that means `value`, if there is one."""
        if value in self.choices:
            return value
        key = get_value_key(value)
        return next((choice for choice in self.choices if get_value_key(choice) == key), None)

    def get_prompt_labels(self) -> Sequence[str]:
        """Return the labels under which a prompt lists the options. There are none beyond the alphabet's length."""
        if self.labels or len(self.choices) > len(ascii_uppercase):
            return self.labels
        return ascii_uppercase[: len(self.choices)]


def get_question_type(program: Program) -> QuestionType:
    """Return the kind of answer that `program` produces."""
    if not program or program[-1].function == "Describe":
        return QuestionType.TEXT
    types = {ValueType.BOOLEAN: QuestionType.BOOLEAN, ValueType.NUMBER: QuestionType.NUMBER}
    return types.get(program[-1].signature.output, QuestionType.PHRASE)


def parse_value(text: str) -> bool | int | float | str:
    """Return what the answer `text` decides: a truth value, a number, or the text itself.

    A one-line phrase loses its final period. A yes or no may go on to give its reason.
    """
    text = text.strip()
    if match := _LEADING_BOOLEAN.match(text):
        return match[1].lower() == "yes"
    phrase = text.removesuffix(".")
    amount = _AMOUNT.fullmatch(phrase)
    number = parse_number(amount[1].replace(",", "") if amount else phrase)
    if number is not None and (amount or phrase.isalpha()):  # digits with a leading zero are an identifier
        return number
    return phrase if len(phrase.split()) <= 4 else text


def parse_answer(text: str, candidates: CandidateSet) -> Any:
    """Return the value of the answer `text`: the option of `candidates` that it names, or else what it says."""
    label = _LEADING_LABEL.match(text)
    labels = list(candidates.get_prompt_labels()) if candidates.is_closed else []
    choice = candidates.find_choice(text.strip()) or candidates.find_choice(parse_value(text))
    if choice is None and label and label[1].upper() in [each.upper() for each in labels]:
        return candidates.choices[[each.upper() for each in labels].index(label[1].upper())]
    return parse_value(text) if choice is None else choice


def get_value_key(value: Any) -> Hashable:
    """Return a key that is equal for values that mean the same, such as "Sofas" and "a couch", or "3" and 3."""
    if isinstance(value, str):
        value = parse_value(value)
    if not isinstance(value, str):
        return type(value) is bool, value
    phrase = _LEADING_ARTICLE.sub("", value.lower().removesuffix("."))
    return canonicalize_word(singularize(canonicalize_word(phrase)))
