"""A nearest-neighbor planner, which needs no training: it adapts the program of the most similar stored question."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from counterlens.agents.planner.base import Plan
from counterlens.programs.inflection import pluralize, singularize
from counterlens.programs.ontology import get_attribute_type
from counterlens.programs.pairs import Example
from counterlens.programs.schema import ANY_OBJECT_NAME, OPEN_ENDED, Program, get_arguments
from counterlens.retrieval.index import TextIndex
from counterlens.retrieval.store import PairStore

MAX_EXAMPLES_PER_SEQUENCE = 60  # stored questions that are indexed for each function sequence
MIN_SIMILARITY = 0.7
_NUM_NEIGHBORS = 16
# Nouns and attribute values are masked, so that similarity depends on a question's structure and not its subject.
_NOUN_PLACEHOLDER = "thing"
_VALUE_PLACEHOLDER = "red"


@dataclass(frozen=True)
class _QuestionTemplate:
    text: str  # "is there a red thing"
    nouns: list[str]
    values: list[str]


class NearestPlanner:
    """A `Planner` over the training questions of `store`."""

    def __init__(self, store: PairStore) -> None:
        examples = [
            example for functions in store.list_function_sequences() for example in _sample_examples(store, functions)
        ]
        self._template_words = {word for example in examples for word in _get_template_words(example)}
        entries_by_text = {}
        for example in examples:
            template = _extract_template(example.question, self._template_words)
            entries_by_text[template.text] = template, example.program
        self._entries = list(entries_by_text.values())
        self._index = TextIndex(store.directory, list(entries_by_text))

    def plan(self, question: str) -> Plan:
        """Return the adapted program of the nearest neighbor of `question`, or the open-ended plan."""
        template = _extract_template(question, self._template_words)
        for index, similarity in self._index.search(template.text, _NUM_NEIGHBORS):
            neighbor, program = self._entries[index]
            has_same_slots = len(neighbor.nouns) == len(template.nouns) and len(neighbor.values) == len(template.values)
            if has_same_slots and similarity >= MIN_SIMILARITY:
                return Plan(_substitute_arguments(program, neighbor, template), min(similarity, 1.0))
        return Plan(OPEN_ENDED, 0.0)

    def plan_all(self, questions: Sequence[str]) -> list[Plan]:
        """Return one plan for each of `questions`, in order."""
        return [self.plan(question) for question in questions]


def _sample_examples(store: PairStore, functions: str) -> Iterator[Example]:
    parameter_strings = store.list_parameter_strings(functions)[:MAX_EXAMPLES_PER_SEQUENCE]
    for parameters in parameter_strings:
        limit = MAX_EXAMPLES_PER_SEQUENCE // len(parameter_strings)
        for pair_id, _ in islice(store.iterate_examples(functions, parameters), limit):
            yield store[pair_id].original


def _tokenize_text(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _get_template_words(example: Example) -> set[str]:
    """Return the words of the question that are neither entity names nor attribute values."""
    arguments = [name for name in get_arguments(example.program, "name") if name != ANY_OBJECT_NAME]
    arguments += [value for value in get_arguments(example.program, "value") if get_attribute_type(value)]
    argument_forms = [*arguments, *map(pluralize, arguments), *map(singularize, arguments)]
    return set(_tokenize_text(example.question)) - set(_tokenize_text(" ".join(argument_forms)))


def _extract_template(question: str, template_words: Collection[str]) -> _QuestionTemplate:
    def get_placeholder(word: str) -> str | None:
        if get_attribute_type(word):
            return _VALUE_PLACEHOLDER
        return None if word in template_words else _NOUN_PLACEHOLDER

    masked_words: list[str] = []
    nouns: list[str] = []
    values: list[str] = []
    for placeholder, group in groupby(_tokenize_text(question), get_placeholder):
        words = list(group)
        if placeholder == _NOUN_PLACEHOLDER:
            masked_words.append(_NOUN_PLACEHOLDER)
            nouns.append(singularize(" ".join(words)))
        elif placeholder == _VALUE_PLACEHOLDER:
            masked_words += [_VALUE_PLACEHOLDER] * len(words)
            values += words
        else:
            masked_words += words
    return _QuestionTemplate(" ".join(masked_words), nouns, values)


def _substitute_arguments(program: Program, source: _QuestionTemplate, target: _QuestionTemplate) -> Program:
    replacements = dict(zip(source.nouns + source.values, target.nouns + target.values, strict=True))
    return tuple(
        step.model_copy(update={"args": tuple(replacements.get(singularize(arg), arg) for arg in step.args)})
        for step in program
    )
