"""Scene graphs: the entities in an image, their attributes and relations, and facts about their classes."""

from collections.abc import Collection
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from counterlens.images.boxes import Box
from counterlens.programs.inflection import get_article
from counterlens.programs.ontology import get_attribute_type, is_kind_of


class Entity(BaseModel):
    """An object or region, with its class `name`, its `attributes` and its bounding `box`."""

    model_config = ConfigDict(frozen=True)

    id: str
    name: str
    attributes: tuple[str, ...] = ()
    box: Box | None = None
    is_countable: bool = True  # false for a crowd, a heap or a background region

    def get_values(self, attribute: str) -> list[str]:
        """Return the entity's values of the type `attribute`, such as "color"."""
        return [value for value in self.attributes if get_attribute_type(value) == attribute]

    def __str__(self) -> str:
        return " ".join([*self.attributes, self.name])


class Triple(NamedTuple):
    """A directed edge from `subject` to `object`, labeled with `relation`."""

    subject: str
    relation: str
    object: str


class SceneGraph(BaseModel):
    """The `entities` of an image and their `relations`. With `facts`, it is CoBRa's knowledge graph."""

    model_config = ConfigDict(frozen=True)

    entities: tuple[Entity, ...] = ()
    relations: tuple[Triple, ...] = ()  # between entity ids
    facts: tuple[Triple, ...] = ()  # about classes: (banana, grows on, a plant)
    attributes: tuple[str, ...] = ()  # of the whole scene: its place and weather
    complete: bool = False  # every instance of a listed class is listed, so counts are exact

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of nodes and edges, including the facts about its entities."""
        fact_count = sum(bool(self.find_entities(fact.subject)) for fact in self.facts)
        return len(self.entities) + fact_count, len(self.relations) + fact_count

    def find_entities(self, name: str) -> list[Entity]:
        """Return the entities whose class is `name` or a hyponym of it."""
        return [entity for entity in self.entities if is_kind_of(entity.name, name)]

    def describe(self, entities: Collection[Entity], relations: Collection[str] = ()) -> str:
        """Return one line of text that lists `entities`, and their edges and facts that are in `relations`."""
        names = {entity.id: entity.name for entity in entities}
        entity_phrases = [get_article(entity.name, str(entity)) + str(entity) for entity in entities]
        relation_phrases = [
            f"{names[subject_id]} {relation} {names[object_id]}"
            for subject_id, relation, object_id in self.relations
            if subject_id in names and object_id in names and relation in relations
        ]
        fact_phrases = [
            " ".join(fact)
            for fact in self.facts
            if fact.relation in relations and any(is_kind_of(name, fact.subject) for name in names.values())
        ]
        return ", ".join(entity_phrases + relation_phrases + fact_phrases)
