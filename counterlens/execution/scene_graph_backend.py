"""Runs a program on a scene graph, where every probability is 0 or 1."""

from collections.abc import Iterable, Sequence
from typing import Any

from counterlens.errors import ProgramError
from counterlens.execution.base import MissingObjectError
from counterlens.execution.interpreter import run_program
from counterlens.execution.values import Distribution, Hypotheses, ObjectSet, ScoredObject, create_boolean
from counterlens.programs.ontology import get_attribute_type, is_kind_of
from counterlens.programs.predicates import COMPARATIVES, check_relation, get_attribute_values, has_value
from counterlens.programs.scene_graph import Entity, SceneGraph
from counterlens.programs.schema import ANY_OBJECT_NAME, SCENE, Program, Step

MAX_DESCRIBED_ENTITIES = 5


def execute_program(program: Program, graph: SceneGraph, *, strict: bool = False) -> str:
    """Return the answer of `program` on `graph`. With `strict`, anything ambiguous or unknown is an error."""
    answer = trace_program(program, graph, strict=strict)[-1]
    if isinstance(answer, bool):
        return "yes" if answer else "no"
    return str(answer)


def trace_program(steps: Sequence[Step], graph: SceneGraph, *, strict: bool = False) -> list[Any]:
    """Return the value of each of `steps` on `graph`: a list of entities, a truth value, a number or a text."""
    backend = SceneGraphBackend(graph, strict)
    execution = run_program(steps, backend)
    if execution.error:
        raise ProgramError(execution.describe_error())
    return [backend.get_entities(value) if isinstance(value, ObjectSet) else value.mode for value in execution.values]


class SceneGraphBackend:
    """The `ExecutionBackend` over `graph`. With `strict` it raises `ProgramError` where it would have to guess."""

    def __init__(self, graph: SceneGraph, strict: bool = False) -> None:
        self._graph = graph
        self._strict = strict
        self._entities_by_id = {entity.id: entity for entity in graph.entities}

    def get_entities(self, objects: ObjectSet) -> list[Entity]:
        """Return the graph's entities for the members of `objects`."""
        return [self._entities_by_id[member.id] for member in objects.objects]

    def find(self, name: str) -> ObjectSet:
        entities = self._graph.entities
        if name == SCENE:
            locations = [entity.name for entity in entities if get_attribute_type(entity.name) in ("place", "room")]
            scene = Entity(id=SCENE, name=SCENE, attributes=(*self._graph.attributes, *locations))
            self._entities_by_id[SCENE] = scene
            return _create_object_set([scene], name)
        if name in (ANY_OBJECT_NAME, "place"):
            return _create_object_set(entities, name)
        matches = self._graph.find_entities(name)
        # An entity that is listed only as "person" may be a man.
        has_broader_entity = any(is_kind_of(name, entity.name) and entity not in matches for entity in entities)
        self.require(not has_broader_entity, "unclear")
        return _create_object_set(matches, name)

    def filter(self, objects: ObjectSet, value: str) -> ObjectSet:
        matches = []
        for entity in self.get_entities(objects):
            holds = has_value(entity, value)
            self.require(holds is not None, "the graph does not say")
            if holds is None:  # what a graph does not state is taken not to hold
                holds = value.startswith("not ")
            if holds:
                matches.append(entity)
        return _create_object_set(matches, objects.noun)

    def relate(self, anchors: ObjectSet, name: str, relation: str, role: str) -> ObjectSet:
        anchor_entities = self._get_referents(anchors)
        matches: dict[Entity, None] = {}
        has_unknown_relation = False
        for candidate in self.get_entities(self.find(name)):
            for anchor in anchor_entities:
                if candidate == anchor:
                    continue
                subject, other = (candidate, anchor) if role == "subject" else (anchor, candidate)
                holds = check_relation(self._graph, subject, relation, other)
                has_unknown_relation |= holds is None
                if holds:
                    matches[candidate] = None
        # Graphs list what holds, not what does not: only a search among all objects may skip unknown relations.
        may_skip_unknown = name == ANY_OBJECT_NAME and bool(matches)
        self.require(not has_unknown_relation or may_skip_unknown, "the graph does not say")
        return _create_object_set(matches, name)

    def resolve(self, objects: ObjectSet) -> ObjectSet:
        if not objects.objects:
            raise MissingObjectError(objects.noun)
        return objects

    def exists(self, objects: ObjectSet) -> Distribution[bool]:
        return create_boolean(bool(objects.objects))

    def count(self, objects: ObjectSet) -> Distribution[int]:
        entities = self.get_entities(objects)
        self.require(self._graph.complete and all(entity.is_countable for entity in entities), "cannot be counted")
        return Distribution({len(entities): 1.0})

    def query(self, objects: ObjectSet, attribute: str, hypotheses: Hypotheses) -> Distribution[str]:
        entities = self._get_referents(objects)
        values = [value for entity in entities for value in get_attribute_values(entity, attribute)]
        if not values:
            raise ProgramError(f"the {entities[0].name} has no {attribute}")
        self.require(len(values) == 1, f"more than one {attribute}")
        return Distribution({values[0]: 1.0})

    def verify(self, objects: ObjectSet, value: str, hypotheses: Hypotheses) -> Distribution[bool]:
        self._get_referents(objects)
        return self.exists(self.filter(objects, value))

    def verify_relation(
        self, objects: ObjectSet, name: str, relation: str, role: str, hypotheses: Hypotheses
    ) -> Distribution[bool]:
        self.require(len(self.find(name).objects) == 1, "the reference is not unique")
        return self.exists(self.relate(objects, name, relation, role))

    def compare(self, first: ObjectSet, relation: str, second: ObjectSet) -> Distribution[bool]:
        first_entity = self._get_referents(first)[0]
        second_entity = self._get_referents(second)[0]
        if relation.startswith("same "):
            return create_boolean(bool(check_relation(self._graph, first_entity, relation, second_entity)))
        if relation not in COMPARATIVES or not (first_entity.box and second_entity.box):
            raise ProgramError(f"the graph does not say which is {relation}")
        dimension, is_greater = COMPARATIVES[relation]
        sizes = getattr(first_entity.box, dimension), getattr(second_entity.box, dimension)
        self.require(max(sizes) > 2 * min(sizes), "the sizes are too similar")
        return create_boolean((sizes[0] > sizes[1]) == is_greater)

    def look_up(self, objects: ObjectSet, relation: str, hypotheses: Hypotheses) -> Distribution[str]:
        name = self._get_referents(objects)[0].name
        facts = [fact for fact in self._graph.facts if fact.relation == relation and is_kind_of(name, fact.subject)]
        if not facts:
            raise ProgramError(f"no such fact about the {name}")
        self.require(len(facts) == 1, "several facts fit")
        return Distribution({facts[0].object: 1.0})

    def describe(self, objects: ObjectSet) -> Distribution[str]:
        is_scene = [member.id for member in objects.objects] == [SCENE]
        entities = list(self._graph.entities) if is_scene else self._get_referents(objects)
        if not entities:
            raise MissingObjectError(objects.noun)
        self.require(len(entities) <= MAX_DESCRIBED_ENTITIES and self._graph.complete, "too much to describe")
        return Distribution({self._graph.describe(entities): 1.0})

    def require(self, is_certain: bool, reason: str) -> None:
        if self._strict and not is_certain:
            raise ProgramError(reason)

    def _get_referents(self, objects: ObjectSet) -> list[Entity]:
        self.resolve(objects)
        self.require(len(objects.objects) == 1, "the reference is not unique")
        return self.get_entities(objects)


def _create_object_set(entities: Iterable[Entity], noun: str) -> ObjectSet:
    members = tuple(ScoredObject(entity.name, 1.0, entity.box, id=entity.id) for entity in entities)
    return ObjectSet(members, noun, noun)
