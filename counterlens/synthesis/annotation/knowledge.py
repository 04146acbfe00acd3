"""External facts, which are merged into a scene graph to form CoBRa's knowledge graph."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from counterlens.datasets.photos import AnnotatedImage
from counterlens.datasets.tables import read_table
from counterlens.errors import InputError
from counterlens.programs.inflection import pluralize, singularize
from counterlens.programs.ontology import get_hypernym_path
from counterlens.programs.scene_graph import SceneGraph, Triple
from counterlens.runtime.files import read_package_toml

_TABLES = read_package_toml(__package__, "knowledge.toml")
BUILTIN_FACTS = [
    Triple(subject, relation, object_name)
    for relation, objects_by_subject in _TABLES["facts"].items()
    for subject, object_name in objects_by_subject.items()
]
# Maps the singular and the plural phrase ("eats", "eat") to the relation.
_RELATIONS_BY_PHRASE = {
    phrase: relation for relation, plural in _TABLES["caption-relations"].items() for phrase in (relation, plural)
}


def read_triples(path: Path) -> list[Triple]:
    """Read facts from the table at `path`, which has the columns subject, relation and object."""
    facts = []
    for row in read_table(path, Triple._fields):
        subject, relation, object_name = map(row.get_text, Triple._fields)
        if row.error or not (subject and relation and object_name):
            cause = row.error or "needs a subject, a relation and an object"
            raise InputError(f"{path}, line {row.line_number}: {cause}")
        facts.append(Triple(singularize(subject.lower()), relation.lower(), object_name))
    return facts


def extract_caption_facts(caption: str, graph: SceneGraph) -> list[Triple]:
    """Return the facts that `caption` states about the classes in `graph`, such as "Zebras eat grass"."""
    relation_pattern = "|".join(_RELATIONS_BY_PHRASE)
    facts = []
    for name in dict.fromkeys(entity.name for entity in graph.entities):
        subject_pattern = f"{re.escape(name)}|{re.escape(pluralize(name))}"
        pattern = rf"\b(?:{subject_pattern}) ({relation_pattern}) ([^.,;:!?\n]{{1,60}})(?=[.,;:!?\n]|$)"
        for phrase, object_name in re.findall(pattern, caption, re.IGNORECASE):
            facts.append(Triple(name, _RELATIONS_BY_PHRASE[phrase.lower()], object_name.strip()))
    return facts


def attach_facts(images: Sequence[AnnotatedImage], user_facts: Sequence[Triple] = ()) -> list[AnnotatedImage]:
    """Add facts about every class in `images` to each scene graph, since an edit may insert any of the classes.

    An image's own facts take precedence over `user_facts`, and those over `BUILTIN_FACTS`.
    """
    class_names = {
        name for image in images for entity in image.graph.entities for name in get_hypernym_path(entity.name)
    }
    all_facts = _merge_facts(user_facts, BUILTIN_FACTS)
    shared_facts = [fact for fact in all_facts if get_hypernym_path(fact.subject)[0] in class_names]
    return [
        replace(image, graph=image.graph.model_copy(update={"facts": _merge_facts(image.graph.facts, shared_facts)}))
        for image in images
    ]


def _merge_facts(overrides: Sequence[Triple], defaults: Sequence[Triple]) -> tuple[Triple, ...]:
    overridden_keys = set(map(_get_fact_key, overrides))
    return (*overrides, *(fact for fact in defaults if _get_fact_key(fact) not in overridden_keys))


def _get_fact_key(fact: Triple) -> tuple[str, str]:
    return get_hypernym_path(fact.subject)[0], fact.relation
