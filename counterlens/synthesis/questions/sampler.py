"""Sample reasoning programs about one entity of a scene graph (CoBRa, section 3.1).

A sampled program may have no valid answer. Callers execute it in strict mode and discard it if that fails.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from counterlens.programs.ontology import ATTRIBUTES, get_attribute_type, get_category, is_kind_of
from counterlens.programs.predicates import CONVERSE, DIRECTIONS, POSITIONS, check_relation, get_attribute_values
from counterlens.programs.scene_graph import Entity, SceneGraph
from counterlens.programs.schema import (
    ANY_OBJECT_NAME,
    Program,
    Step,
    append_conjunction,
    append_step,
    join_branches,
    start_program,
)

_COUNT_COMPARISONS = ("more", "fewer", "equal")  # those that have question templates

Steps = tuple[Step, ...]

# Data sets annotate every instance of these categories, which is not true of furniture, for example.
_EXHAUSTIVE_CATEGORIES = ("animal", "vehicle", "person", "shape")
_MAX_RELATION_DEPTH = 2
_COMMON_VALUE_COUNT = 11  # The ontology lists an attribute's values by descending frequency.
# A uniform sample above these thresholds adds a Filter step or a Relate step to a referring expression.
_FILTER_THRESHOLD = 0.45
_RELATE_THRESHOLD = 0.7


class _RelationSample(NamedTuple):
    other_entity: Entity
    relation: str
    role: str  # The role of the entity that the relation was sampled for: "subject" or "object".


@dataclass(frozen=True)
class ProgramSampler:
    """Samples programs of each question type about one entity.

    Attributes:
        graph: The scene graph that contains the entities.
        subject: The entity that the programs ask about.
        context_entities: Other entities that a program may mention. Must not be empty.
        rng: The source of every random choice.
        counterpart: The subject on the other side of an edit. It supplies the distractor options.
        absent_classes: Object classes that are known not to be in the image.
    """

    graph: SceneGraph
    subject: Entity
    context_entities: Sequence[Entity]
    rng: random.Random
    counterpart: Entity | None = None
    absent_classes: Sequence[str] = ()

    def sample_exist(self) -> Program:
        """Sample a program such as "Is there a red car?"."""
        noun = ""
        if self.graph.complete and self.rng.random() < 0.2:
            noun = _get_exhaustive_category(self.subject) or ""
        reference = self._sample_reference(self.subject, noun=noun, hidden_attribute="hposition")
        return append_step(reference, "Exist")

    def sample_logical_exist(self) -> Program:
        """Sample a program such as "Is there a car or a bus?"."""
        function = self.rng.choice(["Or", "And"])
        if function == "Or" and self.absent_classes:
            other_name = self.rng.choice(self.absent_classes)
        else:
            other_name = self._sample_context_entity().name
        branches = [start_program(self.subject.name), start_program(other_name)]
        colors = self.subject.get_values("color")
        if colors and self.rng.random() < 0.4:
            branches = [append_step(branch, "Filter", colors[0]) for branch in branches]
        first, second = self._shuffle_items([append_step(branch, "Exist") for branch in branches])
        return join_branches(first, second, function)

    def sample_query_name(self) -> Program:
        """Sample a program such as "What is the red vehicle?"."""
        return append_step(self._sample_reference(self.subject, hide_name=True), "Query", "name")

    def sample_query_category(self) -> Program:
        """Sample a program such as "Which category does the red object belong to?"."""
        return append_step(self._sample_reference(self.subject, noun=ANY_OBJECT_NAME), "Query", "category")

    def sample_query_attribute(self) -> Program:
        """Sample a program such as "What color is the car?"."""
        attribute = self._sample_attribute()
        return append_step(self._sample_reference(self.subject, hidden_attribute=attribute), "Query", attribute)

    def sample_verify_attribute(self) -> Program:
        """Sample a program such as "Is the car red?"."""
        attribute = self._sample_attribute()
        reference = self._sample_reference(self.subject, hidden_attribute=attribute)
        return append_step(reference, "Verify", self.rng.choice(self._sample_options(attribute)))

    def sample_verify_conjunction(self) -> Program:
        """Sample a program such as "Is the car red and large?"."""
        non_color_values = [value for value in self.subject.attributes if get_attribute_type(value) != "color"]
        color = self.rng.choice(self._sample_options("color"))
        non_color_value = self.rng.choice(non_color_values or ["large"])
        first, second = self._shuffle_items([color, non_color_value])
        return append_conjunction(self._sample_reference(self.subject, hidden_attribute="color"), first, second)

    def sample_verify_relation(self) -> Program:
        """Sample a program such as "Is the car behind the bus?"."""
        other_entity, relation, role = self._sample_relation(self.subject)
        head, tail = (self.subject, other_entity) if role == "subject" else (other_entity, self.subject)
        return append_step(self._sample_reference(head), "Verify", tail.name, relation, "object")

    def sample_choose_attribute(self) -> Program:
        """Sample a program such as "Is the car red or blue?"."""
        attribute = self._sample_attribute()
        reference = self._sample_reference(self.subject, hidden_attribute=attribute)
        return append_step(reference, "Choose", *self._sample_options(attribute))

    def sample_choose_name(self) -> Program:
        """Sample a program such as "Is the red vehicle a car or a bus?"."""
        distractor = (self.counterpart or self._sample_context_entity()).name
        category = get_category(distractor)
        noun = category if category and category == get_category(self.subject.name) else ANY_OBJECT_NAME
        reference = self._sample_reference(self.subject, noun=noun)
        return append_step(reference, "Choose", *self._shuffle_items([self.subject.name, distractor]))

    def sample_choose_relation(self) -> Program:
        """Sample a program such as "Is the car to the left or to the right of the bus?"."""
        relation = self.rng.choice([*DIRECTIONS, "to the left of", "to the right of"])
        reference = self._sample_reference(self._sample_context_entity())
        return append_step(reference, "Choose", self.subject.name, relation, CONVERSE[relation], "subject")

    def sample_choose_comparative(self) -> Program:
        """Sample a program such as "Which is larger, the car or the bus?"."""
        return join_branches(*self._sample_find_branches(), "Choose", self.rng.choice(["larger", "smaller"]))

    def sample_same_attribute(self) -> Program:
        """Sample a program such as "Are the car and the bus the same color?"."""
        attribute = self.rng.choice(["color", "color", *filter(self.subject.get_values, ["material", "shape"])])
        return join_branches(*self._sample_find_branches(), self.rng.choice(["Same", "Different"]), attribute)

    def sample_all_same(self) -> Program:
        """Sample a program such as "Are all the animals of the same type?"."""
        noun, attribute = self.rng.choice([(_get_exhaustive_category(self.subject), "type"), (None, "color")])
        return append_step(start_program(noun or self.subject.name), self.rng.choice(["Same", "Different"]), attribute)

    def sample_common_attribute(self) -> Program:
        """Sample a program such as "What do the car and the bus have in common?"."""
        return join_branches(*self._sample_find_branches(), "Common")

    def sample_count(self) -> Program:
        """Sample a program such as "How many red cars are there?"."""
        return append_step(self._sample_reference(self.subject, hidden_attribute="hposition"), "Count")

    def sample_compare_counts(self) -> Program:
        """Sample a program such as "Are there more cars than buses?"."""
        return join_branches(*self._sample_count_branches(), "Compare", self.rng.choice(_COUNT_COMPARISONS))

    def sample_arithmetic(self) -> Program:
        """Sample a program such as "How many cars and buses are there in total?"."""
        return join_branches(*self._sample_count_branches(), self.rng.choice(["Add", "Subtract"]))

    def sample_lookup(self) -> Program:
        """Sample a program such as "What is the car used for?"."""
        relations = [fact.relation for fact in self.graph.facts if is_kind_of(self.subject.name, fact.subject)]
        reference = self._sample_reference(self.subject, hide_name=self.rng.random() < 0.6)
        return append_step(reference, "Lookup", self.rng.choice(relations or ["is used for"]))

    def sample_describe(self) -> Program:
        """Sample a program such as "Describe the red vehicle."."""
        return append_step(self._sample_reference(self.subject, hide_name=True), "Describe")

    def _sample_reference(
        self, entity: Entity, *, hide_name: bool = False, noun: str = "", hidden_attribute: str = "", depth: int = 0
    ) -> Steps:
        """Sample the steps of a referring expression for `entity`.

        Args:
            entity: The entity to refer to.
            hide_name: Whether to use a hypernym instead of the entity's name.
            noun: The noun to use. It takes precedence over `hide_name`.
            hidden_attribute: An attribute type whose value the expression must not reveal.
            depth: The number of Relate steps that this expression is nested in.
        """
        if not noun:
            noun = self._sample_hypernym(entity) if hide_name else entity.name
        values = [value for value in entity.attributes if get_attribute_type(value) != hidden_attribute]
        if hidden_attribute not in POSITIONS:
            values += [side for position in POSITIONS for side in get_attribute_values(entity, position)]
        lower_bound = _FILTER_THRESHOLD if noun == ANY_OBJECT_NAME else 0
        specificity = self.rng.uniform(lower_bound, 1 - 0.15 * depth)
        if specificity > _RELATE_THRESHOLD and depth < _MAX_RELATION_DEPTH:
            anchor, relation, role = self._sample_relation(entity)
            return append_step(self._sample_reference(anchor, depth=depth + 1), "Relate", noun, relation, role)
        if specificity > _FILTER_THRESHOLD and values:
            return append_step(start_program(noun), "Filter", self.rng.choice(values))
        return start_program(noun)

    def _sample_hypernym(self, entity: Entity) -> str:
        category = get_category(entity.name) or ANY_OBJECT_NAME
        if category == "food":  # No data set annotates all the food on a table, so "the food" is ambiguous.
            category = entity.name
        return self.rng.choice([category, category, ANY_OBJECT_NAME])

    def _sample_relation(self, entity: Entity) -> _RelationSample:
        """Sample an annotated relation of `entity`, or a spatial relation derived from the boxes."""
        other_entities = {other.id: other for other in self.context_entities if other.id != entity.id}
        annotated_relations = []
        for triple in self.graph.relations:
            if triple.relation in DIRECTIONS or triple.relation == "of":
                continue
            if triple.subject == entity.id and triple.object in other_entities:
                annotated_relations.append(_RelationSample(other_entities[triple.object], triple.relation, "subject"))
            if triple.object == entity.id and triple.subject in other_entities:
                annotated_relations.append(_RelationSample(other_entities[triple.subject], triple.relation, "object"))
        if annotated_relations and self.rng.random() < 0.7:
            return self.rng.choice(annotated_relations)
        other_entity = self.rng.choice(list(other_entities.values()) or self.context_entities)
        directions = [
            direction for direction in DIRECTIONS if check_relation(self.graph, entity, direction, other_entity)
        ]
        return _RelationSample(other_entity, self.rng.choice(directions or list(DIRECTIONS)), "subject")

    def _sample_attribute(self) -> str:
        attribute_types = list(filter(None, map(get_attribute_type, self.subject.attributes)))
        return self.rng.choice([*attribute_types, *attribute_types, *POSITIONS])

    def _sample_options(self, attribute: str) -> list[str]:
        """Return the subject's value of `attribute` and one distractor, in random order."""
        candidates = list(get_attribute_values(self.subject, attribute))
        if self.counterpart:
            candidates += get_attribute_values(self.counterpart, attribute)
        common_values = POSITIONS.get(attribute) or ATTRIBUTES[attribute][:_COMMON_VALUE_COUNT]
        candidates += [*self._shuffle_items(list(common_values)), "other"]
        return self._shuffle_items(list(dict.fromkeys(candidates))[:2])

    def _sample_context_entity(self) -> Entity:
        return self.rng.choice(self.context_entities)

    def _sample_find_branches(self) -> tuple[Steps, Steps]:
        other_name = self._sample_context_entity().name
        first, second = self._shuffle_items([start_program(self.subject.name), start_program(other_name)])
        return first, second

    def _sample_count_branches(self) -> tuple[Steps, Steps]:
        first, second = self._sample_find_branches()
        return append_step(first, "Count"), append_step(second, "Count")

    def _shuffle_items[Item](self, items: list[Item]) -> list[Item]:
        return self.rng.sample(items, len(items))


def _get_exhaustive_category(entity: Entity) -> str | None:
    """Return the category of `entity` if data sets annotate all its instances, and None otherwise."""
    category = get_category(entity.name)
    return category if category in _EXHAUSTIVE_CATEGORIES else None


# The public `sample_*` methods by question type, in definition order. Seeded outputs depend on that order.
SAMPLERS_BY_QUESTION_TYPE: dict[str, Callable[[ProgramSampler], Program]] = {
    name.removeprefix("sample_"): method for name, method in vars(ProgramSampler).items() if name.startswith("sample_")
}
