"""The noun hierarchy, synonyms and attribute types of `ontology.toml`."""

from functools import lru_cache

from counterlens.programs.inflection import singularize
from counterlens.runtime.files import read_package_toml

_TABLES = read_package_toml(__package__, "ontology.toml")


def _split_list(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


CATEGORIES = {category: _split_list(members) for category, members in _TABLES["categories"].items()}
ATTRIBUTES = {attribute: _split_list(values) for attribute, values in _TABLES["attributes"].items()}
_OBJECT_CATEGORIES = {
    verb: _split_list(categories) for verbs, categories in _TABLES["objects"].items() for verb in _split_list(verbs)
}
_CANONICAL_WORDS = {word: _split_list(group)[0] for group in _TABLES["synonyms"] for word in _split_list(group)}
_HYPERNYMS = {member: category for category, members in CATEGORIES.items() for member in members}
_ABSTRACT_CATEGORIES = CATEGORIES.keys() - {"bird", "tree", "bag"}
_POSITION_TYPES = {"left": "hposition", "right": "hposition", "top": "vposition", "bottom": "vposition"}
_ATTRIBUTE_TYPES = {value: attribute for attribute, values in ATTRIBUTES.items() for value in values}


def canonicalize_word(word: str) -> str:
    """Return the canonical synonym of `word`, in lowercase."""
    word = word.strip().lower()
    return _CANONICAL_WORDS.get(word, word)


@lru_cache(maxsize=1024)
def get_synonyms(word: str) -> tuple[str, ...]:
    """Return the canonical `word` and its synonyms."""
    return tuple(synonym for synonym, canonical in _CANONICAL_WORDS.items() if canonical == word) or (word,)


@lru_cache(maxsize=16384)
def get_hypernym_path(noun: str) -> tuple[str, ...]:
    """Return the canonical singular of `noun`, followed by its hypernyms: sofas → couch, furniture."""
    name = canonicalize_word(singularize(noun.strip().lower()))
    hypernym = _HYPERNYMS.get(name)
    if hypernym is None and " " in name:  # a compound is a hyponym of its last word
        hypernym = name.rpartition(" ")[2]
    return (name, *get_hypernym_path(hypernym)) if hypernym else (name,)


@lru_cache(maxsize=65536)
def is_kind_of(noun: str, category: str) -> bool:
    """Return whether `noun` is `category`, or a synonym or hyponym of it."""
    return get_hypernym_path(category)[0] in get_hypernym_path(noun)


def are_compatible_nouns(first: str, second: str) -> bool:
    """Return whether the nouns `first` and `second` can refer to the same object."""
    return is_kind_of(first, second) or is_kind_of(second, first)


@lru_cache(maxsize=16384)
def get_category(noun: str) -> str | None:
    """Return the top-level category of `noun`, or None if it has none."""
    return next((name for name in reversed(get_hypernym_path(noun)[1:]) if name in CATEGORIES), None)


def get_attribute_type(value: str) -> str | None:
    """Return the attribute that `value` belongs to, such as "color" for "red", or None."""
    return _ATTRIBUTE_TYPES.get(canonicalize_word(value))


def get_value_type(value: str) -> str | None:
    """Return the attribute that `value` belongs to, including "hposition" for "left" and "vposition" for "top"."""
    return _POSITION_TYPES.get(value) or get_attribute_type(value)


def get_category_members(category: str) -> list[str]:
    """Return the concrete nouns under `category`, or an empty list if it is not a category."""
    candidate_count = 2 if " " in category else 1  # a compound may name the category of its last word
    for name in get_hypernym_path(category)[:candidate_count]:
        if name in CATEGORIES:
            return [
                noun for noun in _HYPERNYMS if name in get_hypernym_path(noun)[1:] and noun not in _ABSTRACT_CATEGORIES
            ]
    return []


def get_object_categories(verb: str) -> list[str]:
    """Return the categories that `verb`, such as "wearing", takes as its object. Most verbs have none."""
    return _OBJECT_CATEGORIES.get(verb, [])


def is_known_word(word: str) -> bool:
    """Return whether `word` is a noun, category or attribute value of the ontology."""
    return bool(get_category(word) or get_attribute_type(word) or get_hypernym_path(word)[0] in CATEGORIES)
