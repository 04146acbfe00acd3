"""CoBRa's sanity checks, which decide whether a scene graph determines the answer of a program."""

from dataclasses import dataclass

from counterlens.errors import ProgramError
from counterlens.execution.scene_graph_backend import execute_program, trace_program
from counterlens.programs.ontology import is_kind_of
from counterlens.programs.predicates import DIRECTIONS
from counterlens.programs.scene_graph import Entity, SceneGraph
from counterlens.programs.schema import ANY_OBJECT_NAME, Program, Step, get_arguments, validate_program
from counterlens.synthesis.editing.canvas import is_multi_instance_class, is_visible
from counterlens.synthesis.editing.rules import INSERTED_ID_PREFIX

MAX_REFERENCED_ENTITIES = 6  # annotators and viewers disagree on larger counts


@dataclass(frozen=True)
class ProgramResult:
    """The `answer` of `program` on one scene graph, and the `knowledge` that it reads, as text."""

    program: Program
    answer: str
    knowledge: str


def execute_if_answerable(program: Program, graph: SceneGraph, occluded_ids: set[str]) -> ProgramResult | None:
    """Execute `program` on `graph`. Return None if it is ambiguous, trivial, or uses an entity in `occluded_ids`."""
    names = get_arguments(program, "name")
    if len(set(names)) < len(names) or any(_is_underdetermined(step, graph) for step in program):
        return None
    try:
        answer = execute_program(validate_program(program), graph, strict=True)
    except ProgramError:
        return None
    if program[-1].args == ("name",) and answer in names:  # "What is beside the banana?" "A banana."
        return None
    values = trace_program(program, graph)
    if any(step.function == "Count" and not value for step, value in zip(program[:-1], values, strict=False)):
        return None  # arithmetic on an absent class is unnatural
    class_names = [name for name in names if name != ANY_OBJECT_NAME]
    entity_lists = [value for value in values if isinstance(value, list)]
    if program[0].args == (ANY_OBJECT_NAME,):
        entity_lists = entity_lists[1:]
    entity_lists += [graph.find_entities(name) for name in class_names]
    entities = list({entity.id: entity for entity_list in entity_lists for entity in entity_list}.values())
    if len(entities) > MAX_REFERENCED_ENTITIES or not all(is_referable(entity, occluded_ids) for entity in entities):
        return None
    statements = [graph.describe(entities, get_arguments(program, "relation"))]
    statements += [f"no {name}" for name in class_names if not graph.find_entities(name)]
    return ProgramResult(program, answer, ", ".join(filter(None, statements)))


def is_referable(entity: Entity, occluded_ids: set[str]) -> bool:
    """Return whether a question may refer to `entity`, given the `occluded_ids` of the edit."""
    return is_visible(entity) and entity.id not in occluded_ids and not is_kind_of(entity.name, "body part")


def _is_underdetermined(step: Step, graph: SceneGraph) -> bool:
    """Return whether `step` depends on entities that `graph` may omit or leave uncounted."""
    name = step.args[0] if step.signature.args[:1] == ("name",) else ""
    ranges_over_scene = step.function == "Find" or DIRECTIONS.keys() & step.args
    if name == ANY_OBJECT_NAME and ranges_over_scene:  # "What is to the left of the wall?"
        return not (graph.complete and all(entity.is_countable for entity in graph.entities))
    if graph.complete:
        return False
    if step.function == "Count" or (step.function in ("Same", "Different") and len(step.inputs) == 1):
        return True
    is_annotated = any(not entity.id.startswith(INSERTED_ID_PREFIX) for entity in graph.find_entities(name))
    return is_annotated and is_multi_instance_class(name)
