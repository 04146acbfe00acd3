"""The nouns, attribute values and relations of generated questions, from the package's ontology and GQA's."""

import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from counterlens.datasets.tables import read_json
from counterlens.errors import InputError, format_error
from counterlens.programs.ontology import ATTRIBUTES, CATEGORIES
from counterlens.programs.predicates import CONVERSE

WordGroups = dict[str, list[str]]

_PHRASE_PATTERN = re.compile(r"\w[\w -]*")
_PLACE_ATTRIBUTES = ("place", "room")
# Words that determine a question's structure, and so cannot replace other nouns or values.
RESERVED_WORDS = {
    "picture", "image", "photo", "photograph", "scene", "side", "part", "top", "bottom", "front", "left", "right",
    "middle", "center", "name", "piece", "item", "kind", "type", "place", "room", "number", "weather", "color",
    "material", "shape", "thing", "object", "pattern", "size", "text", "word", "letter", "can",
}  # fmt: skip


class Vocabulary:
    """The word lists that generated questions are sampled from.

    Args:
        sources: Training sources. A directory may hold GQA's ontology in `ontology/`.
        rare_words: Words that are sometimes used as nouns, so that the planner learns to copy any word.
    """

    def __init__(self, sources: Sequence[Path], rare_words: Sequence[str]) -> None:
        category_tables = [CATEGORIES, {attribute: ATTRIBUTES[attribute] for attribute in _PLACE_ATTRIBUTES}]
        value_tables = [ATTRIBUTES]
        relations = list(CONVERSE)
        for source in sources:
            category_tables.append(_read_ontology_file(source / "ontology" / "gqa_all_class.json", WordGroups))
            value_tables.append(_read_ontology_file(source / "ontology" / "gqa_all_attribute.json", WordGroups))
            relations += _read_ontology_file(source / "ontology" / "gqa_relation.json", list[str])
        self.categories = _merge_groups(category_tables)
        self.values = _merge_groups(value_tables, exclude=(*_PLACE_ATTRIBUTES, "location", "company"))
        self.relations = [relation for relation in relations if _is_predicative(relation)]
        self.places = sorted({noun for attribute in _PLACE_ATTRIBUTES for noun in self.categories[attribute]})
        self.nouns = sorted({noun for group in self.categories.values() for noun in group})
        self.rare_words = rare_words
        self.sibling_nouns = {noun: group for group in [*self.categories.values(), self.places] for noun in group}
        self.sibling_values = {value: group for group in self.values.values() for value in group}

    def sample_noun(self, rng: random.Random) -> str:
        """Return a known noun or, less often, a compound, a rare word or a pseudoword, sampled with `rng`."""
        uniform_sample = rng.random()
        if uniform_sample < 0.04:
            return f"{rng.choice(self.nouns).split()[0]} {rng.choice(self.nouns).split()[-1]}"
        if uniform_sample < 0.12:
            return rng.choice(self.rare_words)
        if uniform_sample < 0.15:
            return sample_pseudoword(rng)
        return rng.choice(self.categories["person"] if uniform_sample < 0.25 else self.nouns)

    def sample_value(self, rng: random.Random) -> str:
        """Return a value of a uniformly chosen attribute, sampled with `rng`."""
        return rng.choice(self.values[rng.choice(list(self.values))])


def sample_pseudoword(rng: random.Random) -> str:
    """Return a pronounceable string of two to four syllables, sampled with `rng`."""
    syllables = [rng.choice("bcdfghjklmnpqrstvwz") + rng.choice("aeiou") for _ in range(rng.randint(2, 4))]
    return "".join(syllable + rng.choice(["", "", "", *"lnrtk"]) for syllable in syllables)


def _read_ontology_file[Table: (WordGroups, list[str])](path: Path, table_type: type[Table]) -> Table:
    if not path.is_file():
        return table_type()
    try:
        return TypeAdapter(table_type).validate_python(read_json(path))
    except ValidationError as error:
        raise InputError(f"{path}: not a part of GQA's ontology ({format_error(error)})") from error


def _merge_groups(tables: Sequence[Mapping[str, list[str]]], exclude: Sequence[str] = ()) -> WordGroups:
    merged: dict[str, set[str]] = {}
    for table in tables:
        for name, members in table.items():
            merged.setdefault(name, set()).update(filter(_PHRASE_PATTERN.fullmatch, set(members) - RESERVED_WORDS))
    return {name: sorted(members) for name, members in merged.items() if members and name not in exclude}


def _is_predicative(relation: str) -> bool:
    """Return whether `relation` is grammatical after "is"."""
    return bool(_PHRASE_PATTERN.fullmatch(relation)) and not relation.startswith("same ") and relation != "contain"
