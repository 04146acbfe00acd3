"""CoBRa's knowledge editing rules (section 3.2). Each edits the scene graph and lists the operations to render."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from counterlens.images.boxes import Box
from counterlens.images.colors import COLOR_RGB
from counterlens.programs.ontology import are_compatible_nouns, get_category, is_kind_of
from counterlens.programs.predicates import DIRECTIONS, are_similar_colors, check_relation
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.synthesis.editing.canvas import Canvas, get_box, has_reliable_label, is_object, is_visible
from counterlens.synthesis.editing.editors import EditOperation, Erase, Insert, Mirror, Recolor
from counterlens.synthesis.editing.instance_bank import Instance, InstanceBank, extract_cutout, is_isolated, is_movable

INSERTED_ID_PREFIX = "new-"  # marks the entities that an edit added
MAX_PLACEMENT_ATTEMPTS = 30
_MIRRORED_RELATIONS = {"to the left of": "to the right of", "to the right of": "to the left of"}


@dataclass(frozen=True)
class GraphEdit:
    """The result of one editing rule.

    Attributes:
        label: The rule and its arguments, such as "removeEntity(dog)".
        graph: The edited scene graph.
        operations: The image operations that render the edit.
        old_entity: The target before the edit, or None if it was added.
        new_entity: The target after the edit, or None if it was removed.
    """

    label: str
    graph: SceneGraph
    operations: tuple[EditOperation, ...]
    old_entity: Entity | None
    new_entity: Entity | None

    def find_occluded_ids(self) -> set[str]:
        """Return the ids of other entities that the operations may cover or recolor. No question may use them."""
        targets = [operation.entity for operation in self.operations if not isinstance(operation, Mirror)]
        overlapped_ids = {
            entity.id
            for entity in self.graph.entities
            if any(get_box(entity).compute_coverage(get_box(target)) > 0.25 for target in targets)
        }
        return overlapped_ids - {target.id for target in targets}


@dataclass(frozen=True)
class EditRules:
    """The editing rules for one canvas. A rule returns None if it finds nothing to edit.

    Attributes:
        canvas: The image and scene graph to edit.
        rng: The source of randomness.
        instance_bank: The instances to insert.
        split: The split of the canvas's image.
        category_counts: The number of entities of each category in the whole source.
        frozen_ids: The entities that an earlier edit affected, and that no rule may edit.
    """

    canvas: Canvas
    rng: random.Random
    instance_bank: InstanceBank
    split: str
    category_counts: Mapping[str | None, int]
    frozen_ids: frozenset[str] = frozenset()

    def remove_entity(self) -> GraphEdit | None:
        """Remove an object."""
        entity = self._sample_entity(self._is_erasable)
        if entity is None:
            return None
        graph = self._replace_entity(entity, None)
        return GraphEdit(f"removeEntity({entity.name})", graph, (Erase(entity),), entity, None)

    def add_entity(self) -> GraphEdit | None:
        """Add an instance of a class that the scene lacks, or another instance of a class that it has."""
        repeat_class = self.canvas.graph.complete and self.rng.random() < 0.5
        instance = self._sample_instance(lambda name: self._contains_class(name) == repeat_class)
        if instance is None:
            return None
        box = self._find_free_box(instance.cutout)
        if box is None:
            return None
        entity = self._create_entity(instance, box)
        graph = self._replace_entity(None, entity)
        return GraphEdit(f"addEntity({entity.name})", graph, (Insert(entity, instance.cutout),), None, entity)

    def add_relationship(self) -> GraphEdit | None:
        """Add an object, with a spatial relation to an existing one."""
        anchor = self._sample_entity(is_object)
        instance = self._sample_instance(lambda name: not self._contains_class(name))
        if anchor is None or instance is None:
            return None
        box = self._find_free_box(instance.cutout)
        if box is None:
            return None
        entity = self._create_entity(instance, box)
        directions = [name for name in DIRECTIONS if check_relation(self.canvas.graph, entity, name, anchor)]
        if not directions:
            return None
        triple = Triple(entity.id, self.rng.choice(directions), anchor.id)
        graph = self._replace_entity(None, entity)
        graph = graph.model_copy(update={"relations": (*graph.relations, triple)})
        label = f"addRelationship({entity.name}, {triple.relation}, {anchor.name})"
        return GraphEdit(label, graph, (Insert(entity, instance.cutout),), None, entity)

    def change_relationship(self) -> GraphEdit | None:
        """Move one object, or mirror the scene."""
        entity = self._sample_entity(self._is_relocatable)
        if entity is None or self.rng.random() >= 0.5:
            return self._mirror_scene()
        cutout = extract_cutout(self.canvas, entity)
        box = self._find_free_box(cutout) if cutout else None
        if cutout is None or box is None:
            return self._mirror_scene()
        moved_entity = entity.model_copy(update={"box": box})
        label = f"changeRelationship({entity.name}, moved)"
        operations = Erase(entity), Insert(moved_entity, cutout)
        return GraphEdit(label, self._replace_entity(entity, moved_entity), operations, entity, moved_entity)

    def replace_class(self) -> GraphEdit | None:
        """Replace an object with one of another class, from the same category if possible."""
        old_entity = self._sample_entity(lambda entity: self._is_erasable(entity) and get_box(entity).area >= 0.025)
        if old_entity is None:
            return None
        # With the same category, "which animal?" applies to both sides of the pair.
        category = get_category(old_entity.name)
        instance = self._sample_instance(lambda name: not self._contains_class(name) and get_category(name) == category)
        instance = instance or self._sample_instance(lambda name: not self._contains_class(name))
        if instance is None:
            return None
        box = self._fit_cutout(instance.cutout, get_box(old_entity))
        if box.area < 0.03:
            return None
        new_entity = self._create_entity(instance, box)
        label = f"replaceClass({old_entity.name}, {new_entity.name})"
        operations = Erase(old_entity), Insert(new_entity, instance.cutout)
        return GraphEdit(label, self._replace_entity(old_entity, new_entity), operations, old_entity, new_entity)

    def replace_property(self) -> GraphEdit | None:
        """Recolor an object. The color is sampled uniformly, so a class's typical color does not predict it."""
        old_entity = self._sample_entity(_is_recolorable)
        if old_entity is None:
            return None
        old_color = old_entity.get_values("color")[0]
        colors = [color for color in COLOR_RGB if color != old_color and not are_similar_colors(color, old_color)]
        # Another entity's color is preferred at times, or "are they the same color?" would rarely be yes.
        graph = self.canvas.graph
        scene_colors = [value for entity in graph.entities for value in entity.attributes if value in colors]
        new_color = self.rng.choice(scene_colors if scene_colors and self.rng.random() < 0.3 else colors)
        attributes = tuple(new_color if value == old_color else value for value in old_entity.attributes)
        new_entity = old_entity.model_copy(update={"attributes": attributes})
        edited_graph = self._replace_entity(old_entity, new_entity).model_copy(update={"relations": graph.relations})
        label = f"replaceProperty({old_entity.name}, {old_color}, {new_color})"
        return GraphEdit(label, edited_graph, (Recolor(old_entity, new_color),), old_entity, new_entity)

    def with_edits(self, canvas: Canvas, edits: Sequence[GraphEdit]) -> EditRules:
        """Return the rules for `canvas`, the result of `edits`, with the entities that `edits` affected frozen."""
        frozen_ids = set()
        for edit in edits:
            frozen_ids |= {entity.id for entity in (edit.old_entity, edit.new_entity) if entity}
            frozen_ids |= edit.find_occluded_ids()
        return replace(self, canvas=canvas, frozen_ids=frozenset(frozen_ids))

    def _mirror_scene(self) -> GraphEdit | None:
        subject = None if self.frozen_ids else self._sample_entity(self._is_salient)
        if subject is None:
            return None
        graph = self.canvas.graph
        entities = tuple(map(_mirror_entity, graph.entities))
        relations = tuple(map(_mirror_relation, graph.relations))
        graph = graph.model_copy(update={"entities": entities, "relations": relations})
        label = f"changeRelationship({subject.name}, mirrored)"
        return GraphEdit(label, graph, (Mirror(),), subject, _mirror_entity(subject))

    def _sample_entity(self, predicate: Callable[[Entity], bool]) -> Entity | None:
        """Rare categories have a higher weight, which balances the source's distribution."""
        entities = [entity for entity in self.canvas.graph.entities if self._is_editable(entity) and predicate(entity)]
        weights = [self.category_counts.get(get_category(entity.name), 1) ** -0.5 for entity in entities]
        return self.rng.choices(entities, weights)[0] if entities else None

    def _sample_instance(self, class_filter: Callable[[str], bool]) -> Instance | None:
        return self.instance_bank.sample_instance(self.rng, self.split, class_filter)

    def _is_editable(self, entity: Entity) -> bool:
        if not is_visible(entity) or entity.id in self.frozen_ids or is_kind_of(entity.name, "body part"):
            return False
        if not self.canvas.graph.complete and (not has_reliable_label(entity) or is_kind_of(entity.name, "person")):
            return False
        return not self.canvas.has_small_mask(entity)

    def _is_salient(self, entity: Entity) -> bool:
        """The entity is large and unique in its class, so "where is the ...?" is unambiguous."""
        graph = self.canvas.graph
        class_name = entity.name if graph.complete else get_category(entity.name) or entity.name
        is_unique = len(graph.find_entities(class_name)) == 1
        return is_object(entity) and get_box(entity).area >= 0.03 and is_unique and not is_kind_of(entity.name, "fruit")

    def _is_erasable(self, entity: Entity) -> bool:
        graph = self.canvas.graph
        category = get_category(entity.name) or entity.name
        # An incomplete graph that lists two instances of these categories often omits more.
        is_undercounted = not graph.complete and category in ("animal", "vehicle", "tableware")
        if is_undercounted and len(graph.find_entities(category)) > 1:
            return False
        if is_kind_of(entity.name, "bag") and len(graph.find_entities("bag")) > 1:  # annotators confuse bag types
            return False
        return is_movable(entity, graph) and 0.02 <= get_box(entity).area <= 0.3

    def _is_relocatable(self, entity: Entity) -> bool:
        return self._is_salient(entity) and self._is_erasable(entity) and is_isolated(entity, self.canvas.graph)

    def _contains_class(self, name: str) -> bool:
        """In an incomplete graph a "sofa" may be an armchair, so all furniture counts as one class."""
        graph = self.canvas.graph
        if not graph.complete and is_kind_of(name, "furniture"):
            name = "furniture"
        return any(are_compatible_nouns(name, entity.name) for entity in graph.entities)

    def _create_entity(self, instance: Instance, box: Box) -> Entity:
        entity_id = f"{INSERTED_ID_PREFIX}{self.rng.getrandbits(32):x}"
        colors = tuple(instance.entity.get_values("color"))
        return Entity(id=entity_id, name=instance.entity.name, attributes=colors, box=box)

    def _replace_entity(self, old_entity: Entity | None, new_entity: Entity | None) -> SceneGraph:
        """Return the graph with `new_entity` added, and without `old_entity` and its relations."""
        graph = self.canvas.graph
        removed_id = old_entity.id if old_entity else None
        entities = [entity for entity in graph.entities if entity.id != removed_id]
        if new_entity:
            entities.append(new_entity)
        relations = [triple for triple in graph.relations if removed_id not in (triple.subject, triple.object)]
        return graph.model_copy(update={"entities": tuple(entities), "relations": tuple(relations)})

    def _fit_cutout(self, cutout: Image.Image, bounds: Box) -> Box:
        """Return the largest box with the aspect ratio of `cutout` that is bottom-aligned and centered in `bounds`."""
        width = cutout.width / self.canvas.image.width
        height = cutout.height / self.canvas.image.height
        scale = min(bounds.width / width, bounds.height / height, 2)
        center_x = bounds.center[0]
        half_width = scale * width / 2
        return Box(center_x - half_width, bounds.bottom - scale * height, center_x + half_width, bounds.bottom)

    def _find_free_box(self, cutout: Image.Image) -> Box | None:
        graph = self.canvas.graph
        occupied_boxes = [
            get_box(entity) for entity in graph.entities if is_movable(entity, graph) or entity.id in self.frozen_ids
        ]
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            size = self.rng.uniform(0.3, 0.42)
            left = self.rng.uniform(0, 1 - size)
            top = self.rng.uniform(0, 1 - size)
            box = self._fit_cutout(cutout, Box(left, top, left + size, top + size))
            if box.area >= 0.035 and all(other.compute_coverage(box) < 0.12 for other in occupied_boxes):
                return box
        return None


def _is_recolorable(entity: Entity) -> bool:
    return len(entity.get_values("color")) == 1 and not is_kind_of(entity.name, "person")


def _mirror_entity(entity: Entity) -> Entity:
    box = entity.box and Box(1 - entity.box.right, entity.box.top, 1 - entity.box.left, entity.box.bottom)
    return entity.model_copy(update={"box": box})


def _mirror_relation(triple: Triple) -> Triple:
    return triple._replace(relation=_MIRRORED_RELATIONS.get(triple.relation, triple.relation))


EDIT_RULES = (
    EditRules.remove_entity,
    EditRules.add_entity,
    EditRules.add_relationship,
    EditRules.change_relationship,
    EditRules.replace_class,
    EditRules.replace_property,
)
