"""States what an execution found: as evidence with boxes, as sentences, and as a scene graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from counterlens.execution.geometry import describe_position
from counterlens.execution.interpreter import Execution
from counterlens.execution.values import (
    MIN_RELIABILITY,
    Distribution,
    EvidenceSource,
    ObjectSet,
    Observation,
    ScoredObject,
)
from counterlens.programs.inflection import pluralize, singularize
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.programs.schema import ANY_OBJECT_NAME, SCENE, Step, parse_image_filter
from counterlens.programs.verbalizer import add_indefinite_article, state_absence, state_step_value

MIN_REPORTED_PROBABILITY = 0.4
MIN_LOCATED_PROBABILITY = 0.1
MAX_REPORTED_OBJECTS = 24


@dataclass(frozen=True)
class StepEvidence:
    """An `observation` that `step` made."""

    step: Step
    observation: Observation

    def to_json(self) -> dict[str, Any]:
        """Return it as an item of a result's `evidence`."""
        observation = self.observation
        item = {
            "step": str(self.step),
            "text": observation.text,
            "probability": round(float(observation.probability), 4),
            "image": observation.image,
            "box": [round(float(edge), 4) for edge in observation.box] if observation.box else None,
        }
        return item if observation.page is None else item | {"page": observation.page}


def collect_evidence(execution: Execution) -> list[StepEvidence]:
    """Return the observations of every step of `execution`, in order."""
    program, values, missing = execution.program, execution.values, execution.missing
    evidence = []
    for index, value in enumerate(values):
        if isinstance(value, Distribution):
            observations = _observe_distribution(program, index, value)
        elif missing and value.noun == missing.noun:
            evidence.append(StepEvidence(program[index], Observation(state_absence(missing.noun), missing.probability)))
            return evidence
        elif _is_restricted_to_one_image(program, index):
            continue
        else:
            observations = _observe_objects(value, _get_consumer(execution, index))
        evidence += [StepEvidence(program[index], observation) for observation in observations]
    if missing:
        evidence.append(
            StepEvidence(program[len(values)], Observation(state_absence(missing.noun), missing.probability))
        )
    return evidence


def format_sentences(evidence: Sequence[StepEvidence]) -> str:
    """Return `evidence` as a rationale of one sentence a line."""
    return "\n".join(dict.fromkeys(item.observation.text for item in evidence))


def build_scene_graph(execution: Execution) -> SceneGraph:
    """Return the objects that `execution` selected, with the attributes and relations that it found."""
    entities: dict[int, Entity] = {}
    relations = []
    entity_indices: dict[int, int] = {}  # from a step to the step that introduced its object
    for index, (step, value) in enumerate(zip(execution.program, execution.values, strict=False)):
        source_index = entity_indices.get(step.inputs[0]) if step.inputs else None
        if isinstance(value, ObjectSet):
            is_missing = execution.missing and execution.missing.noun == value.noun
            if value.max_probability < MIN_LOCATED_PROBABILITY or is_missing:
                continue
            if step.function == "Filter" and source_index is not None:
                entity_indices[index] = source_index
                entities[source_index] = _add_attribute(entities[source_index], step.args[0])
                continue
            entity_indices[index] = index
            entities[index] = Entity(id=str(index), name=singularize(value.noun))
            if step.function == "Relate" and source_index is not None:
                subject, other = (index, source_index) if step.args[2] == "subject" else (source_index, index)
                relations.append(Triple(str(subject), step.args[1], str(other)))
        elif source_index is not None and step.args == ("name",):
            entities[source_index] = entities[source_index].model_copy(update={"name": value.mode})
        elif source_index is not None and step.function in ("Query", "Choose", "Count"):
            attribute = f"count {value.mode}" if step.function == "Count" else value.mode
            entities[source_index] = _add_attribute(entities[source_index], attribute)
        elif source_index is not None and step.function == "Verify" and len(step.args) == 1:
            attribute = step.args[0] if value.mode else f"not {step.args[0]}"
            entities[source_index] = _add_attribute(entities[source_index], attribute)
    return SceneGraph(entities=tuple(entities.values()), relations=tuple(relations))


def _add_attribute(entity: Entity, attribute: str) -> Entity:
    return entity.model_copy(update={"attributes": (*entity.attributes, attribute)})


def _is_restricted_to_one_image(program: Sequence[Step], index: int) -> bool:
    """Return whether the next step keeps one image's objects, which makes step `index`'s others irrelevant."""
    return any(
        index in step.inputs and step.function == "Filter" and parse_image_filter(step.args[0]) is not None
        for step in program
    )


def _get_consumer(execution: Execution, index: int) -> Distribution | None:
    """Return the value of the step that draws a conclusion from step `index`, if one reads it directly."""
    for step, value in zip(execution.program, execution.values, strict=False):
        if index in step.inputs and isinstance(value, Distribution):
            return value
    return None


def _observe_objects(objects: ObjectSet, consumer: Distribution | None) -> list[Observation]:
    if objects.noun == SCENE:
        return []
    # A count, a presence check or a name is the finding itself, and it brings its own boxes.
    own_sources = (EvidenceSource.COUNT, EvidenceSource.PRESENCE, EvidenceSource.NAME)
    if objects.noun == ANY_OBJECT_NAME or (consumer and consumer.source in own_sources):
        return [Observation(f"Looked for {_describe_target(objects)}.", objects.max_probability)]
    members = [member for member, _ in objects.get_referent_weights() if member.probability > MIN_REPORTED_PROBABILITY]
    if len(members) > 1:
        text = f"Found {len(members)} candidates for the {objects.phrase}; the best is {_locate(members[0])}."
        return [_observe_box(text, member.probability, member) for member in members[:MAX_REPORTED_OBJECTS]]
    best_object = members[0] if members else objects.best_object
    if best_object is None or best_object.probability < MIN_LOCATED_PROBABILITY:
        return [Observation(f"Could not locate the {objects.phrase}.", 1 - objects.max_probability)]
    verb = "Found" if members else "Perhaps found"
    # After a phrase such as "cup on the table", a bare position would read as part of it.
    position = _locate(best_object) if objects.phrase.endswith(objects.noun) else f"({_locate(best_object)})"
    return [_observe_box(f"{verb} the {objects.phrase} {position}.", best_object.probability, best_object)]


def _describe_target(objects: ObjectSet) -> str:
    is_bare_noun = objects.phrase == objects.noun
    return pluralize(objects.noun) if is_bare_noun else add_indefinite_article(objects.phrase, objects.noun)


def _observe_distribution(program: Sequence[Step], index: int, value: Distribution) -> list[Observation]:
    if value.observations or program[index].function == "Number":
        return list(value.observations)
    if value.reliability < MIN_RELIABILITY:
        return [Observation("The tools could not measure this.", 1 - value.reliability)]
    text = state_step_value(program, index, value.mode)
    if value.source == EvidenceSource.MODEL and program[index].function in ("Query", "Verify", "Choose", "Lookup"):
        text = f"{text.removesuffix('.')}, as the model sees it."
    probability = value.get_probability(value.mode)
    if value.members:
        return [_observe_box(text, member.probability, member) for member in value.members[:MAX_REPORTED_OBJECTS]]
    subject = value.subject
    is_absent = value.mode is False and program[index].function == "Exist"
    if subject is None or subject.probability < MIN_LOCATED_PROBABILITY or is_absent:
        return [Observation(text, probability, subject.image if subject else 0)]
    return [_observe_box(text, probability, subject)]


def _observe_box(text: str, probability: float, member: ScoredObject) -> Observation:
    return Observation(text, probability, member.image, member.box)


def _locate(member: ScoredObject) -> str:
    return describe_position(member.box) if member.box else "in the image"
