"""What a scene graph says about one thing or two: true, false, or None where it does not settle the matter."""

from counterlens.programs.ontology import (
    canonicalize_word,
    get_attribute_type,
    get_category,
    get_hypernym_path,
    is_kind_of,
)
from counterlens.programs.scene_graph import Entity, SceneGraph

# Direction words: the axis (0 across, 1 down) and the sign along it.
SIDES = {"left": (0, -1), "right": (0, 1), "top": (1, -1), "bottom": (1, 1)}
DIRECTIONS = {"to the left of": (0, -1), "to the right of": (0, 1), "above": (1, -1), "below": (1, 1)}
POSITIONS = {"hposition": ("left", "right"), "vposition": ("top", "bottom")}
SHORT_ANSWERS = {"to the left of": "left", "to the right of": "right", "in front of": "front"}
# Each comparative with the dimension of a box that it compares, and whether the greater one wins.
COMPARATIVES = {
    "larger": ("area", True),
    "bigger": ("area", True),
    "smaller": ("area", False),
    "taller": ("height", True),
    "shorter": ("height", False),
    "wider": ("width", True),
}
SIZE_WORDS = {"large": "larger", "small": "smaller", "tall": "taller", "short": "shorter"}
_CONVERSES = [
    ("to the left of", "to the right of"),
    ("above", "below"),
    ("in front of", "behind"),
    *((relation, relation) for relation in ("near", "next to", "beside")),
]
CONVERSE = dict(_CONVERSES) | {second: first for first, second in _CONVERSES}
MIN_SIDE_OFFSET = 0.1  # how far from the middle a thing must be before people agree on its side
_SIMILAR_COLOR_GROUPS = [
    {"gray", "silver", "white"}, {"gray", "black", "dark"}, {"brown", "tan", "beige", "khaki", "cream colored"},
    {"yellow", "gold", "blond", "tan"}, {"red", "maroon", "pink"}, {"orange", "red"}, {"orange", "brown"},
    {"orange", "yellow"}, {"blue", "teal", "light blue", "dark blue"}, {"green", "teal"}, {"purple", "pink"},
    {"brown", "dark brown", "light brown", "brunette", "dark"}, {"white", "beige", "cream colored"},
]  # fmt: skip


def has_value(entity: Entity, value: str) -> bool | None:
    """Return whether `entity` has `value`: an attribute, a side of the image, a class, or "not" one of these."""
    value = canonicalize_word(value)
    if value.startswith("not "):
        opposite = has_value(entity, value.removeprefix("not "))
        return None if opposite is None else not opposite
    if value in map(canonicalize_word, entity.attributes) or is_kind_of(entity.name, value):
        return True
    if entity.box and value in SIDES:
        axis, sign = SIDES[value]
        offset = sign * (entity.box.center[axis] - 0.5)
        return None if abs(offset) < MIN_SIDE_OFFSET else offset > 0
    if entity.box and value == "middle":
        return all(abs(coordinate - 0.5) < 0.25 for coordinate in entity.box.center)
    if attribute := get_attribute_type(value):
        known_values = entity.get_values(attribute)
        return False if known_values and not any(are_similar_colors(value, other) for other in known_values) else None
    return False if get_category(value) and not is_kind_of(value, entity.name) else None


def are_similar_colors(first: str, second: str) -> bool:
    """Return whether people often disagree between the color names `first` and `second`."""
    return any({canonicalize_word(first), canonicalize_word(second)} <= colors for colors in _SIMILAR_COLOR_GROUPS)


def get_attribute_values(entity: Entity, attribute: str) -> list[str]:
    """Return every value that `entity` has for `attribute`."""
    attribute = canonicalize_word(attribute)
    if attribute == "name":
        return [entity.name]
    if attribute == "type":
        return [get_hypernym_path(entity.name)[0]]
    if attribute == "category":
        return [category] if (category := get_category(entity.name)) else []
    if attribute in POSITIONS:
        return [side for side in POSITIONS[attribute] if has_value(entity, side)]
    return entity.get_values(attribute) + (entity.get_values("room") if attribute == "place" else [])


def check_relation(graph: SceneGraph, subject: Entity, relation: str, other: Entity) -> bool | None:
    """Return whether `subject` is `relation` `other` in `graph`, or None if the graph does not say."""
    if relation.startswith("same "):
        subject_values, other_values = (
            get_attribute_values(entity, relation.removeprefix("same ")) for entity in (subject, other)
        )
        return bool(set(subject_values) & set(other_values)) if subject_values and other_values else None
    if relation in DIRECTIONS and subject.box and other.box:
        axis, sign = DIRECTIONS[relation]
        distance = sign * (subject.box.center[axis] - other.box.center[axis])
        mean_extent = sum(box[axis + 2] - box[axis] for box in (subject.box, other.box)) / 2
        if abs(distance) > 0.8 * mean_extent:  # the boxes hardly overlap along this axis
            return distance > 0
    relations = graph.relations
    converse = CONVERSE.get(relation)
    if (subject.id, relation, other.id) in relations or (other.id, converse, subject.id) in relations:
        return True
    if (other.id, relation, subject.id) in relations or (subject.id, converse, other.id) in relations:
        return False
    return None
