"""Data augmentation: counterfactual examples, and the noise of informal typing."""

import random
from collections.abc import Iterator
from string import ascii_lowercase

from counterlens.agents.planner.operations import get_slots
from counterlens.agents.planner.tokenization import MAX_WORDS, Words, generate_typos, split_words
from counterlens.programs.inflection import pluralize, singularize
from counterlens.training.dataset import TrainingExample
from counterlens.training.grammar import Grammar
from counterlens.training.vocabulary import Vocabulary

_REPLACEABLE_SLOTS = ("name", "value")
_DETERMINERS = {"the", "a", "an", "any", "this", "or", "and", "both", "either", "many"}
_ABBREVIATIONS = {
    "you": "u", "are": "r", "what": "wat", "picture": "pic", "color": "colour", "people": "ppl", "and": "n",
}  # fmt: skip
_AUXILIARY_VERBS = {"is", "are", "do", "does"}
_QUESTION_WORDS = {*_AUXILIARY_VERBS, "what", "which", "who", "how", "where", "why"}


def create_counterfactual(example: TrainingExample, vocabulary: Vocabulary, rng: random.Random) -> TrainingExample:
    """Return `example` with its nouns and attribute values replaced by others from `vocabulary`."""
    words: list[str] = []
    replacements: dict[str, str] = {}
    for phrase, is_replaceable in _segment_phrases(example, vocabulary):
        if is_replaceable and phrase not in replacements:
            replacements[phrase] = _sample_replacement(phrase, vocabulary, rng)
        words += replacements.get(phrase, phrase).split()
    # "any dogs" has the parameter "dog".
    replacements = {singularize(old): singularize(new) or new for old, new in replacements.items()} | replacements
    parameters = example.parameters
    if parameters:
        parameters = tuple(
            _replace_parameter(parameter, replacements) if slot in _REPLACEABLE_SLOTS else parameter
            for slot, parameter in zip(get_slots(example.operations), parameters, strict=True)
        )
    return TrainingExample(tuple(words[:MAX_WORDS]), example.operations, parameters)


def _replace_parameter(parameter: str, replacements: dict[str, str]) -> str:
    negation = "not " if parameter.startswith("not ") else ""
    value = parameter.removeprefix(negation)
    return negation + replacements.get(value, value)


def _segment_phrases(example: TrainingExample, vocabulary: Vocabulary) -> Iterator[tuple[str, bool]]:
    """Yield the question's phrases, each with whether it is a replaceable noun or attribute value."""
    words = example.words
    start = 0
    while start < len(words):
        candidates = (" ".join(words[start : start + length]) for length in (3, 2, 1))
        match = next((text for text in candidates if _is_replaceable(text, start, example, vocabulary)), None)
        phrase = match or words[start]
        yield phrase, match is not None
        start += len(phrase.split())


def _is_replaceable(phrase: str, start: int, example: TrainingExample, vocabulary: Vocabulary) -> bool:
    singular = singularize(phrase)
    if phrase not in vocabulary.sibling_values and singular not in vocabulary.sibling_nouns:
        return False
    if not example.parameters:  # only the preceding word shows that "watch" is not a verb
        is_color = vocabulary.sibling_values.get(phrase) is vocabulary.values["color"]
        return is_color or example.words[start - 1] in _DETERMINERS
    occurrences = [
        (slot, parameter.removeprefix("not "))
        for slot, parameter in zip(get_slots(example.operations), example.parameters, strict=True)
        if singular in singularize(parameter)
    ]
    return bool(occurrences) and all(
        slot in _REPLACEABLE_SLOTS and value in (phrase, singular) for slot, value in occurrences
    )


def _sample_replacement(phrase: str, vocabulary: Vocabulary, rng: random.Random) -> str:
    if phrase in vocabulary.sibling_values:
        return rng.choice(vocabulary.sibling_values[phrase])
    siblings = vocabulary.sibling_nouns[singularize(phrase)]
    keeps_category = siblings is vocabulary.places or rng.random() < 0.4
    noun = rng.choice(siblings) if keeps_category else vocabulary.sample_noun(rng)
    return noun if singularize(phrase) == phrase else pluralize(noun)


def add_typing_noise(example: TrainingExample, grammar: Grammar, rng: random.Random) -> TrainingExample:
    """Return `example` with some of: filler words from `grammar`, no articles or commas, abbreviations, a typo."""
    words = example.words
    if rng.random() < 0.25:
        words = _add_filler_words(words, grammar, rng)
    if rng.random() < 0.25:
        words = tuple(word for word in words if word not in ("the", "a", "an") or rng.random() < 0.2) or words
    if rng.random() < 0.6:
        words = split_words(" ".join(words).replace(" 's", "s").replace(" ,", "")) or words
    if rng.random() < 0.15:
        words = tuple(_ABBREVIATIONS.get(word, word) if rng.random() < 0.6 else word for word in words)
    if rng.random() < 0.4:
        index = rng.randrange(len(words))
        words = (*words[:index], _add_typo(words[index], rng), *words[index + 1 :])
    return example._replace(words=words[:MAX_WORDS])


def _add_filler_words(words: Words, grammar: Grammar, rng: random.Random) -> Words:
    text = " ".join(words)
    if rng.random() < 0.5:
        symbol = "prefix" if words[0] in _QUESTION_WORDS or rng.random() < 0.3 else "request_prefix"
        return split_words(f"{grammar.expand_symbol(symbol, rng).text} {text}")
    is_yes_no = words[0] in _AUXILIARY_VERBS and "or" not in words
    symbol = "yes_no_suffix" if is_yes_no and rng.random() < 0.4 else "suffix"
    return split_words(f"{text} {grammar.expand_symbol(symbol, rng).text}")


def _add_typo(word: str, rng: random.Random) -> str:
    if not word.isalpha():
        return word
    if len(word) > 2 and rng.random() < 0.45:  # a typo that the spelling corrector may not correct
        index = rng.randrange(1, len(word))
        return word[:index] + rng.choice(["", rng.choice(ascii_lowercase)]) + word[index + 1 :]
    return rng.choice(list(generate_typos(word)))
