"""Checks that a program covers its question: it invents no entity, and drops no word that changes the answer."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from counterlens.agents.planner.question_parser import AUXILIARY_VERBS, find_image_filters, remove_image_reference
from counterlens.agents.planner.tokenization import Words, generate_typos, split_words, to_participle
from counterlens.programs.inflection import NUMBER_WORDS, singularize
from counterlens.programs.ontology import (
    canonicalize_word,
    get_attribute_type,
    get_synonyms,
    get_value_type,
    is_known_word,
)
from counterlens.programs.schema import OPEN_ENDED, Program, get_arguments, get_function_names, parse_image_filter
from counterlens.programs.verbalizer import get_step_noun
from counterlens.runtime.files import read_package_toml

_COPIED_SLOTS = ("name", "value", "relation", "attribute", "comparative", "comparison", "literal")
# Phrases in which a negation, a number or a side does not have its usual meaning.
_IDIOMS = re.compile(
    rf"\bor (?:not|no)$|\b(?:{AUXILIARY_VERBS}) not (?:it|he|she|they|there)$|^(?:{AUXILIARY_VERBS}) not\b"
    r"|\b(?:the|these|those) two\b|\bthe other\b|\b(?:which|the|this|that) one\b|, right$|\bright now\b|\bhand side\b"
)
_UNRESOLVED_REFERENCE = re.compile(r"\bthe (?:other|previous|earlier) (?P<noun>\w+)", re.I)
_OPEN_ATTRIBUTES = ("color", "material", "shape", "size", "pattern", "activity", "weather", "place", "room")
_COUNTED_KINDS = re.compile(r"\b(?:many|number of) (?:\w+ )?(kinds|types|sorts)\b")  # Count counts instances
_RESTRICTION = re.compile(
    r"\b(?:only|except|ignor\w+|exclud\w+|disregard|skip|leave out|focus|assum\w+|suppose|imagine|pretend|if"
    r"|(?:not|don['’]?t) (?:count|include))\b",
    re.I,
)
_QUANTITY = re.compile(r"(?!(?:1[89]|20)\d\d$)\d[\d./+]*")  # a number that is not a year


class _WordLists(NamedTuple):
    function_words: frozenset[str]
    function_word_typos: frozenset[str]
    negations: frozenset[str]
    numerals: frozenset[str]
    implicit_names: frozenset[str]
    generic_nouns: frozenset[str]
    function_keywords: dict[str, list[str]]
    attribute_words: dict[str, list[str]]
    paraphrases: dict[str, list[str]]


@cache
def _load_word_lists() -> _WordLists:
    tables = read_package_toml(__package__, "coverage.toml")
    function_words = frozenset(tables["function_words"].split())
    return _WordLists(
        function_words=function_words,
        function_word_typos=frozenset(typo for word in function_words for typo in generate_typos(word)),
        negations=frozenset(tables["negations"].split()),
        numerals=frozenset([*NUMBER_WORDS, *tables["numerals"].split()]),
        implicit_names=frozenset(tables["implicit_names"].split()),
        generic_nouns=frozenset(tables["generic_nouns"].split()),
        function_keywords={function: words.split() for function, words in tables["function_keywords"].items()},
        attribute_words={attribute: words.split() for attribute, words in tables["attribute_words"].items()},
        paraphrases={argument: words.split() for argument, words in tables["paraphrases"].items()},
    )


def find_coverage_error(program: Program, question: str) -> str:
    """Return why `program` does not cover `question`, or "" if it does. `question` has no options or instructions."""
    if program == OPEN_ENDED:
        return ""
    if operand_error := _find_operand_error(program):
        return operand_error
    if "Find" not in get_function_names(program):
        dropped_words = _find_dropped_quantities(program, question)
    elif reference := _find_unresolved_reference(question):
        return f'the plan cannot tell what "{reference}" refers to'
    elif invented_argument := _find_invented_argument(program, question):
        return f'the plan uses "{invented_argument}", which the question does not ask about'
    else:
        values = get_arguments(program, "value")
        dropped_words = [image_filter for image_filter in find_image_filters(question) if image_filter not in values]
        dropped_words += find_dropped_words(program, question)
    return f'the plan drops the {_classify_word(dropped_words[0])} "{dropped_words[0]}"' if dropped_words else ""


def find_context_error(program: Program, context: Sequence[str]) -> str:
    """Return an error if a sentence of `context`, which `program` does not use, restricts the question."""
    restriction = next(filter(_RESTRICTION.search, context), None)
    return f'the plan drops the condition "{restriction}"' if restriction and program != OPEN_ENDED else ""


def find_dropped_words(program: Program, question: str) -> list[str]:
    """Return the words of `question` that may change the answer and that `program` does not account for."""
    argument_words = [word for argument in get_arguments(program, *_COPIED_SLOTS) for word in split_words(argument)]
    implied_words = _get_implied_words(program)
    text = _IDIOMS.sub("", " ".join(split_words(remove_image_reference(question))))
    if program[-1].function == "Choose":  # the options replace the adjective in "How tall is it, short or tall?"
        text = re.sub(r"^how \w+", "", text)
    dropped_words = _COUNTED_KINDS.findall(text)
    for word, count in Counter(text.split()).items():
        if not word[0].isalnum() or is_function_word(word) or word in implied_words:
            continue
        match_count = sum(are_word_variants(word, argument_word) for argument_word in argument_words)
        # A noun may be repeated, but in "the red cup on the red mat" each modifier needs its own step.
        if match_count < (count if get_attribute_type(word) else 1):
            dropped_words.append(word)
    return dropped_words


def is_function_word(word: str) -> bool:
    """Return whether `word`, which may have a typo, is one that a program need not contain."""
    word_lists = _load_word_lists()
    if word in word_lists.function_words:
        return True
    is_content_word = word in word_lists.negations or word in word_lists.numerals or is_known_word(word)
    return word in word_lists.function_word_typos and not is_content_word


@lru_cache(maxsize=65536)
def are_word_variants(question_word: str, argument_word: str) -> bool:
    """Return whether `question_word` is `argument_word`, or an inflection, synonym, paraphrase or typo of it."""
    question_forms = _get_word_forms(question_word)
    if question_forms & _get_word_forms(argument_word):
        return True
    if question_word in _load_word_lists().paraphrases.get(argument_word, ()):
        return True
    return not is_known_word(question_word) and not question_forms.isdisjoint(generate_typos(argument_word))


def find_word(words: Words, argument: str) -> list[int]:
    """Return the indices in `words` of the last word of `argument`, or of a variant of it."""
    return [index for index, word in enumerate(words) if are_word_variants(word, argument.split()[-1])]


def _get_word_forms(word: str) -> set[str]:
    singular = singularize(word) or word
    return {
        word,
        re.sub("(?<=.)s$", "", word),
        re.sub("(?<=ss)es$", "", word),
        singular,
        canonicalize_word(singular),
        to_participle(word),
    }


def _get_implied_words(program: Program) -> set[str]:
    """Return the words that `program` expresses without containing them, as Query(height) does "tall"."""
    word_lists = _load_word_lists()
    values = get_arguments(program, "value")
    attributes = get_arguments(program, "attribute")
    attributes += [get_value_type(value) or "" for value in values]
    if values and program[-1].function != "Query":  # "Is it violet in color?", "What is it doing, yoga or ballet?"
        attributes += _OPEN_ATTRIBUTES
    implied_words = {*attributes}
    for attribute in attributes:
        implied_words.update(word_lists.attribute_words.get(attribute, ()))
    if program[-1].function != "Query":  # here an adjective is a modifier: "Is the big dog small?"
        implied_words = {word for word in implied_words if not get_attribute_type(word)}
    for function in get_function_names(program):
        implied_words.update(word_lists.function_keywords.get(function, ()))
    for name in get_arguments(program, "name"):  # "tennis racket" is planned as Find(racket)
        implied_words.update(" ".join(get_synonyms(canonicalize_word(name))).split())
    return implied_words


def _find_unresolved_reference(question: str) -> str | None:
    """Return a phrase such as "the other dog", unless an earlier part of `question` names the first dog."""
    for match in _UNRESOLVED_REFERENCE.finditer(question):
        if not _is_mentioned(match["noun"].lower(), split_words(question[: match.start()])):
            return match[0]
    return None


def _find_invented_argument(program: Program, question: str) -> str | None:
    word_lists = _load_word_lists()
    words = split_words(question)
    for name in get_arguments(program, "name"):
        if name not in word_lists.implicit_names and not (_is_noun(name) and _is_mentioned(name, words)):
            return name
    for step in program:  # "the dog next to the dog" needs the word twice
        if "role" in step.signature.args:
            name = step.args[0]
            is_own_anchor = are_word_variants(get_step_noun(program, step.inputs[0]), name)
            if is_own_anchor and name not in word_lists.implicit_names and len(find_word(words, name)) < 2:
                return name
    image_filters = find_image_filters(question)
    for value in get_arguments(program, "value"):
        is_image_filter = parse_image_filter(value) is not None
        if not (value in image_filters if is_image_filter else _is_mentioned(value, words)):
            return value
    return None


def _is_noun(name: str) -> bool:
    """Return whether `name` can be the class of an object, unlike "there", "one" or "three dogs"."""
    word_lists = _load_word_lists()
    words = name.split()
    if words[0] in word_lists.numerals or words[0].isdigit() or words[0] in word_lists.negations:
        return False
    return name in word_lists.generic_nouns or not all(map(is_function_word, words))


def _is_mentioned(argument: str, question_words: Words) -> bool:
    """Return whether every word of `argument`, or of a synonym, is in `question_words`."""
    return any(
        all(any(are_word_variants(word, part) for word in question_words) for part in split_words(phrase))
        for phrase in {argument, *get_synonyms(canonicalize_word(argument))}
    )


def _find_operand_error(program: Program) -> str | None:
    for literal in get_arguments(program, "literal"):
        if not all(
            word[0].isdigit() or word in _load_word_lists().numerals for word in literal.replace("-", " ").split()
        ):
            return f'the plan takes "{literal}" for a number'
    for step in program:
        if len(step.inputs) == 2:
            first, second = (program[index] for index in step.inputs)
            if first == second and first.function == "ReadNumber":
                return f'the plan reads "{first.args[0]}" for both operands of {step.function}'
    return None


def _find_dropped_quantities(program: Program, question: str) -> list[str]:
    """Return the numbers that an arithmetic `program` omits. Labels are approximate, so other words are not checked."""
    if "Number" not in get_function_names(program):
        return []
    argument_words = split_words(" ".join(get_arguments(program, "literal", "label")))
    return [word for word in split_words(question) if _QUANTITY.fullmatch(word) and word not in argument_words]


def _classify_word(word: str) -> str:
    if parse_image_filter(word) is not None:
        return "reference to"
    if word in _load_word_lists().negations:
        return "negation"
    if word[0].isdigit() or word in _load_word_lists().numerals:
        return "number"
    if get_value_type(word):
        return "modifier"
    return "object" if is_known_word(word) else "word"
