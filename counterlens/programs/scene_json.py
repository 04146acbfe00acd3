"""The JSON format of model-generated scene graphs, in which relations refer to objects by name."""

import json
from typing import Any

from pydantic_core import from_json

from counterlens.programs.ontology import are_compatible_nouns
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple

MAX_TEXT_LENGTH = 100_000
_MAX_ITEMS = 100
_MAX_PHRASE_LENGTH = 80
_RELATION_KEYS = ("subject", "relation", "object")
_PHRASE_SCHEMA = {"type": "string", "pattern": "^[A-Za-z0-9][A-Za-z0-9 '-]{0,29}$"}


def _create_array_schema(properties: dict[str, Any], min_items: int) -> dict[str, Any]:
    item = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "array", "items": item, "minItems": min_items, "maxItems": 6}


# Every array and string is bounded, so constrained decoding terminates even if the model repeats itself.
SCENE_GRAPH_SCHEMA = {
    "type": "object",
    "properties": {
        "objects": _create_array_schema(
            {"name": _PHRASE_SCHEMA, "attributes": {"type": "array", "items": _PHRASE_SCHEMA, "maxItems": 3}}, 1
        ),
        "relations": _create_array_schema(dict.fromkeys(_RELATION_KEYS, _PHRASE_SCHEMA), 0),
    },
    "required": ["objects", "relations"],
    "additionalProperties": False,
}


def parse_scene_graph(text: str) -> SceneGraph:
    """Return the valid objects and relations in `text`, which may be truncated. A truncated string is dropped."""
    start = max(text.find("{"), 0)
    try:
        document = from_json(text[start:MAX_TEXT_LENGTH], allow_partial=True)
    except ValueError, TypeError:
        document = None
    entities = []
    for index, item in enumerate(_get_items(document, "objects")):
        if name := _normalize_phrase(item.get("name")):
            entities.append(Entity(id=str(index), name=name, attributes=_parse_attributes(item.get("attributes"))))
    relations = []
    for item in _get_items(document, "relations") + _get_items(document, "relationships"):
        subject_name, relation, object_name = (_normalize_phrase(item.get(key)) for key in _RELATION_KEYS)
        if subject_name and relation and object_name:
            subject_id = _resolve_entity_id(subject_name, entities)
            relations.append(Triple(subject_id, relation, _resolve_entity_id(object_name, entities)))
    return SceneGraph(entities=tuple(entities), relations=tuple(dict.fromkeys(relations)))


def scene_graph_to_json(graph: SceneGraph) -> str:
    """Serialize the entities and relations of `graph` in the format of `SCENE_GRAPH_SCHEMA`."""
    names = {entity.id: entity.name for entity in graph.entities}
    objects = [{"name": entity.name, "attributes": entity.attributes} for entity in graph.entities]
    relations = [
        {"subject": names[triple.subject], "relation": triple.relation, "object": names[triple.object]}
        for triple in graph.relations
    ]
    return json.dumps({"objects": objects, "relations": relations}, ensure_ascii=False)


def _parse_attributes(values: Any) -> tuple[str, ...]:
    if isinstance(values, dict):
        values = list(values.values())
    elif not isinstance(values, list):
        values = [values]
    return tuple(dict.fromkeys(filter(None, map(_normalize_phrase, values))))


def _resolve_entity_id(name: str, entities: list[Entity]) -> str:
    """Return the id of the entity called `name`. Append one to `entities` if none matches."""
    exact_matches = [entity for entity in entities if entity.name == name]
    matches = exact_matches or [entity for entity in entities if are_compatible_nouns(entity.name, name)]
    if matches:
        return matches[0].id
    entities.append(Entity(id=f"implied-{len(entities)}", name=name))
    return entities[-1].id


def _get_items(document: Any, key: str) -> list[dict[str, Any]]:
    items = document.get(key) if isinstance(document, dict) else None
    if not isinstance(items, list):
        return []
    return [item for item in items if isinstance(item, dict)][:_MAX_ITEMS]


def _normalize_phrase(value: Any) -> str:
    return value.strip().lower()[:_MAX_PHRASE_LENGTH] if isinstance(value, str) else ""
