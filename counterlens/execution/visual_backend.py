"""Runs a program on images, with a detector, the pixels and small questions to the model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from counterlens.errors import ProgramError
from counterlens.execution import geometry
from counterlens.execution.base import MissingObjectError
from counterlens.execution.operators import compute_agreement
from counterlens.execution.tools.base import ObjectDetector
from counterlens.execution.tools.calibration import TOOL_CALIBRATION
from counterlens.execution.tools.color import get_base_colors
from counterlens.execution.tools.crop import crop_image
from counterlens.execution.tools.vqa import QuestionTool
from counterlens.execution.values import (
    Distribution,
    EvidenceSource,
    Hypotheses,
    ScoredObject,
    compute_logit,
    create_boolean,
)
from counterlens.execution.visual_attributes import AttributeReader
from counterlens.execution.visual_objects import (
    Constraint,
    VisualObjectSet,
    detect_objects,
    get_box,
    is_same_object,
    remove_duplicates,
)
from counterlens.images.loading import ImageInput
from counterlens.programs.inflection import singularize
from counterlens.programs.ontology import (
    CATEGORIES,
    are_compatible_nouns,
    canonicalize_word,
    get_attribute_type,
    get_category_members,
    get_hypernym_path,
    get_object_categories,
)
from counterlens.programs.predicates import COMPARATIVES, SIZE_WORDS
from counterlens.programs.schema import ANY_OBJECT_NAME, SCENE, parse_image_filter
from counterlens.programs.verbalizer import (
    add_indefinite_article,
    format_predicate,
    get_copula,
    is_object_noun,
    resolve_pronoun,
)

CERTAIN_DETECTION = 0.8  # above this, the model is not asked whether a referent is present
RELIABLE_DETECTION = 0.65
MAX_MODEL_LOGIT = 6.0  # models differ in how extreme their probabilities get
PLAUSIBLE_COLOR_COUNT = 5  # the prior odds against an object having a color that a question names
MIN_CONSTRAINT_SCORE = 0.02
MAX_CLOSE_UPS = 12
COUNT_CLOSE_UP_MARGIN = 0.15


class VisualBackend:
    """The `ExecutionBackend` for one question about `images`.

    Args:
        images: The question's images.
        detector: Finds objects.
        questions: Asks the answering model. None for a remote model, which gives no probabilities.
        earlier_image_count: The number of images that the conversation showed before `images`.
    """

    def __init__(
        self,
        images: Sequence[ImageInput],
        detector: ObjectDetector,
        questions: QuestionTool | None = None,
        earlier_image_count: int = 0,
    ) -> None:
        self.images = images
        self.attributes = AttributeReader(images, detector, questions)
        self._detector = detector
        self._questions = questions
        self._earlier_image_count = earlier_image_count

    def find(self, name: str) -> VisualObjectSet:
        noun = resolve_pronoun(name)
        indices = tuple(range(len(self.images)))
        if noun == SCENE:
            scenes = tuple(ScoredObject(SCENE, 1.0, image=index) for index in indices)
            return VisualObjectSet(scenes, noun, noun, scenes, images=indices)
        members = get_category_members(noun)
        phrases = ["object" if noun == ANY_OBJECT_NAME else singularize(noun)]
        if get_hypernym_path(noun)[0] != "person":  # detectors know "person", but not "furniture"
            phrases += members
        detections = remove_duplicates(detect_objects(self._detector, self.images, indices, phrases))
        categories = (next(name for name in get_hypernym_path(noun) if name in CATEGORIES),) if members else ()
        return VisualObjectSet(detections, noun, noun, detections, images=indices, categories=categories)

    def filter(self, objects: Any, value: str) -> VisualObjectSet:
        conversation_index = parse_image_filter(value)
        if conversation_index is not None:
            return objects.restrict_to_image(self._get_image_index(conversation_index))
        positive_value = canonicalize_word(value.removeprefix("not "))
        constraint = self._create_value_constraint(objects, positive_value)
        if value.startswith("not "):
            score = constraint.score
            is_measured = constraint.source != EvidenceSource.MODEL
            constraint = replace(constraint, score=lambda member: 1 - score(member) * (1 if is_measured else 0.5))
            constraint = replace(constraint, negated=True)
        return objects.add_constraint(constraint)

    def relate(self, anchors: Any, name: str, relation: str, role: str) -> VisualObjectSet:
        objects = self.find(name)
        if len(anchors.images) == 1:
            objects = objects.restrict_to_image(anchors.images[0])
        if objects.noun == ANY_OBJECT_NAME and role == "object":
            objects = replace(objects, categories=tuple(get_object_categories(relation)))
        missing_anchor = self._find_missing_object(anchors)
        if missing_anchor:
            return replace(objects, objects=(), missing_anchor=missing_anchor)
        source = EvidenceSource.POSITION if geometry.is_direction(relation) else EvidenceSource.MODEL
        candidate = f"the {singularize(objects.noun)}"
        anchor = add_indefinite_article(singularize(anchors.noun), singularize(anchors.noun))
        question = (
            f"Is {candidate} {relation} {anchor}?" if role == "subject" else f"Is {anchor} {relation} {candidate}?"
        )
        score = partial(_score_relation, anchors.get_referent_weights(), anchors.reliability, relation, role)
        return objects.add_constraint(Constraint(score, source, question))

    def resolve(self, objects: Any) -> VisualObjectSet:
        missing = self._find_missing_object(objects)
        if missing:
            raise missing
        return objects

    def exists(self, objects: Any) -> Distribution[bool]:
        if objects.missing_anchor:
            return create_boolean(1 - objects.missing_anchor.probability, EvidenceSource.PRESENCE)
        # The model is asked about appearance and interaction. Boxes decide position, which it often gets wrong.
        has_appearance = objects.has_constraint(EvidenceSource.COLOR, EvidenceSource.MODEL)
        probability = self.estimate_presence(objects, objects.phrase if has_appearance else objects.noun)
        if not objects.has_constraint(EvidenceSource.POSITION, EvidenceSource.COLOR):
            return create_boolean(probability, EvidenceSource.PRESENCE, subject=objects.best_object)
        best_probability = max((member.probability for member in objects.detections), default=0.0)
        satisfaction = max(
            (
                member.probability / best_probability * objects.score_constraints(member, _MEASURED_SOURCES)
                for member in objects.detections
            ),
            default=0.5,
        )
        has_position = objects.has_constraint(EvidenceSource.POSITION)
        source = EvidenceSource.POSITION if has_position else EvidenceSource.PRESENCE
        probability *= satisfaction if has_position else satisfaction**0.5
        return create_boolean(probability, source, subject=objects.best_object)

    def count(self, objects: Any) -> Distribution[int]:
        if objects.missing_anchor:
            return Distribution({0: objects.missing_anchor.probability}, EvidenceSource.COUNT)
        slope, threshold = TOOL_CALIBRATION["count"]
        instances = [
            replace(member, probability=float(expit(slope * (compute_logit(member.probability) - threshold))))
            for member in objects.detections
        ]
        presence = self.estimate_referent_presence(objects)
        # If the class is present and no instance was found, the detector is blind to it, and its count means nothing.
        best_probability = max((member.probability for member in objects.detections), default=0.0)
        reliability = max(min(1.0, (best_probability / RELIABLE_DETECTION) ** 2), 1 - 2 * presence)
        if instances:
            instances[0] = replace(instances[0], probability=max(instances[0].probability, presence))
        members = self._verify_instances(objects, instances)
        probabilities = np.ones(1)
        for member in members:
            probabilities = np.convolve(probabilities, [1 - member.probability, member.probability])
        distribution = Distribution(dict(enumerate(probabilities.tolist())), EvidenceSource.COUNT, reliability)
        counted = sorted(members, key=lambda member: -member.probability)[: distribution.mode]
        return replace(distribution, members=tuple(counted))

    def query(self, objects: Any, attribute: str, hypotheses: Hypotheses) -> Distribution[str]:
        return self.attributes.query(self.resolve(objects), attribute, hypotheses)

    def verify(self, objects: Any, value: str, hypotheses: Hypotheses) -> Distribution[bool]:
        self.resolve(objects)
        if value.startswith("not "):
            positive = self.verify(objects, value.removeprefix("not "), {})
            return create_boolean(
                positive.get_probability(False), positive.source, positive.reliability, positive.subject
            )
        subject = objects.best_object
        canonical_value = canonicalize_word(value)
        if geometry.is_position(canonical_value):
            probability = self.attributes.measure_position(objects, canonical_value)
            return create_boolean(probability, EvidenceSource.POSITION, objects.reliability, subject)
        if _is_color(value):
            colors = self.attributes.query_color(objects, {})
            return create_boolean(_score_color(colors.probabilities, value), EvidenceSource.COLOR, subject=subject)
        view, is_close_up = self.attributes.select_view(objects)
        phrase = objects.noun if is_close_up else objects.phrase
        question = f"{get_copula(objects.noun).title()} the {phrase} {format_predicate(value)}?"
        probability = self._ask_yes_no(view, question, {} if is_close_up else hypotheses)
        if not is_object_noun(value):
            return create_boolean(probability, subject=subject)
        located = self._constrain_like(self.find(value), objects)
        probability = _average_logits(probability, located.max_probability)
        return create_boolean(probability, EvidenceSource.NAME, subject=located.best_object or subject)

    def verify_relation(
        self, objects: Any, name: str, relation: str, role: str, hypotheses: Hypotheses
    ) -> Distribution[bool]:
        related = self.relate(self.resolve(objects), name, relation, role)
        unconstrained = replace(related, objects=related.detections)
        presence = self.estimate_referent_presence(unconstrained)
        if geometry.is_direction(relation):
            weights = unconstrained.get_referent_weights()
            holds = sum(weight * related.score_constraints(member) for member, weight in weights) if weights else 0.5
            probability = holds * min(1.0, 2 * presence)
            reliability = max(min(objects.reliability, unconstrained.reliability), 1 - 2 * presence)
            return create_boolean(probability, EvidenceSource.POSITION, reliability, unconstrained.best_object)
        referent = f"the {objects.phrase}"
        other = add_indefinite_article(related.noun, related.noun)
        if role == "subject":
            question = f"{get_copula(related.noun).title()} {other} {relation} {referent}?"
        else:
            question = f"{get_copula(objects.noun).title()} {referent} {relation} {other}?"
        probability = self._ask_yes_no(self.images[objects.best_image], question, hypotheses)
        probability = min(_average_logits(probability, presence), 2 * presence)
        if related.detections and objects.objects:
            plausibility = max(
                related.score_constraints(member) for member, _ in unconstrained.get_referent_weights()[:3]
            )
            probability *= min(1.0, 4 * plausibility) ** unconstrained.reliability
        return create_boolean(probability, subject=related.best_object)

    def compare(self, first: Any, relation: str, second: Any) -> Distribution[bool]:
        if relation.startswith("same "):
            distributions = [self.query(objects, relation.removeprefix("same "), {}) for objects in (first, second)]
            return create_boolean(min(compute_agreement(distributions), 0.99))
        if relation in COMPARATIVES and first.best_object and second.best_object:
            probability = geometry.score_comparative(get_box(first.best_object), relation, get_box(second.best_object))
            return create_boolean(probability, EvidenceSource.POSITION, min(first.reliability, second.reliability))
        image = self.images[first.best_image]
        forward = self._ask_yes_no(image, f"Is the {first.phrase} {relation} than the {second.phrase}?", {})
        backward = self._ask_yes_no(image, f"Is the {second.phrase} {relation} than the {first.phrase}?", {})
        return create_boolean(_average_logits(forward, 1 - backward))  # both orders, which cancels a bias toward yes

    def look_up(self, objects: Any, relation: str, hypotheses: Hypotheses) -> Distribution[str]:
        return self.attributes.query(self.resolve(objects), f"fact '{relation}'", hypotheses)

    def describe(self, objects: Any) -> Distribution[str]:
        subject = self.resolve(objects).best_object
        position = f" {geometry.describe_position(subject.box)}" if subject and subject.box else ""
        return Distribution(
            {f"the {objects.noun}{position}": 1.0}, EvidenceSource.POSITION, objects.reliability, subject
        )

    def require(self, is_certain: bool, reason: str) -> None:
        """Images leave doubt about everything, and the probabilities carry it."""

    def compute_presence_features(self, objects: VisualObjectSet, phrase: str) -> list[float]:
        """Return the inputs of the "presence" weights: the detector's logit of `objects`, the model's of `phrase`."""
        best_detection = max(objects.detections, key=lambda member: member.probability, default=None)
        image = self.images[best_detection.image if best_detection else objects.images[0]]
        question = (
            f"{get_copula(objects.noun).title()} there {add_indefinite_article(phrase, objects.noun)} in the image?"
        )
        model_logit = np.clip(compute_logit(self._ask_yes_no(image, question, {})), -MAX_MODEL_LOGIT, MAX_MODEL_LOGIT)
        return [compute_logit(max(best_detection.probability if best_detection else 0.0, 0.01)), float(model_logit)]

    def estimate_presence(self, objects: VisualObjectSet, phrase: str) -> float:
        """Return the probability that the images show `phrase`, whose head noun `objects` are detections of."""
        if objects.noun == SCENE or (objects.noun == ANY_OBJECT_NAME and phrase == ANY_OBJECT_NAME):
            return 1.0
        if not self._questions:
            return max((member.probability for member in objects.detections), default=0.0)
        *weights, bias = TOOL_CALIBRATION["presence"]
        return float(expit(np.dot(weights, self.compute_presence_features(objects, phrase)) + bias))

    def estimate_referent_presence(self, objects: VisualObjectSet) -> float:
        best_probability = max((member.probability for member in objects.detections), default=0.0)
        if best_probability > CERTAIN_DETECTION:
            return best_probability
        return self.estimate_presence(objects, objects.noun)

    def _find_missing_object(self, objects: VisualObjectSet) -> MissingObjectError | None:
        """A question presupposes its referent, so only strong evidence from both detector and model rejects it."""
        if objects.missing_anchor or not self._questions:
            return objects.missing_anchor
        presence = self.estimate_referent_presence(objects)
        if presence < TOOL_CALIBRATION["missing_threshold"]:
            return MissingObjectError(objects.noun, 1 - presence)
        return None

    def _create_value_constraint(self, objects: VisualObjectSet, value: str) -> Constraint:
        if geometry.is_position(value):
            return Constraint(
                lambda member: max(geometry.score_position(get_box(member), value), MIN_CONSTRAINT_SCORE),
                EvidenceSource.POSITION,
            )
        if _is_color(value):
            measure = self.attributes.measure_pixel_colors
            return Constraint(lambda member: _score_color(measure(member), value), EvidenceSource.COLOR)
        question = f"Is the {singularize(objects.noun)} {format_predicate(value)}?"
        if value in SIZE_WORDS and objects.best_object:
            typical_box = get_box(objects.best_object)
            return Constraint(
                lambda member: geometry.score_comparative(get_box(member), SIZE_WORDS[value], typical_box) ** 0.5,
                EvidenceSource.MODEL,
                question,
            )
        phrase = value if are_compatible_nouns(value, objects.noun) else f"{value} {singularize(objects.noun)}"
        described = detect_objects(self._detector, self.images, objects.images, [phrase])
        return Constraint(partial(_score_description, described), EvidenceSource.MODEL, question)

    def _verify_instances(self, objects: VisualObjectSet, instances: list[ScoredObject]) -> list[ScoredObject]:
        """Score `instances` by the constraints of `objects`. The model checks on close-ups what no tool measures."""
        members = [
            replace(member, probability=member.probability * objects.score_constraints(member, _MEASURED_SOURCES))
            for member in instances
            if member.probability > 0.01
        ]
        unverified = [constraint for constraint in objects.constraints if constraint.source == EvidenceSource.MODEL]
        if not unverified:
            return members
        members = [member for member in members if member.probability > 0.3]
        if not self._questions or len(members) > MAX_CLOSE_UPS:
            raise ProgramError(f"the {objects.phrase} cannot be checked one by one")
        verified = []
        for member in members:
            view = self.images[member.image]
            if len(members) > 1:
                view = crop_image(view, get_box(member), COUNT_CLOSE_UP_MARGIN, self._questions.get_image_edge(view))
            probability = member.probability
            for constraint in unverified:
                holds = self._questions.ask_yes_no(view, constraint.question)
                probability *= 1 - holds if constraint.negated else holds
            verified.append(replace(member, probability=probability))
        return verified

    def _constrain_like(self, candidates: VisualObjectSet, objects: VisualObjectSet) -> VisualObjectSet:
        if len(objects.images) == 1:
            candidates = candidates.restrict_to_image(objects.images[0])
        for constraint in objects.constraints:
            candidates = candidates.add_constraint(constraint)
        return candidates

    def _ask_yes_no(self, image: ImageInput, question: str, hypotheses: Hypotheses) -> float:
        if True in hypotheses and False in hypotheses:
            return hypotheses[True] / (hypotheses[True] + hypotheses[False])
        if not self._questions:
            raise ProgramError(f"no tool answers {question!r}")
        return self._questions.ask_yes_no(image, question)

    def _get_image_index(self, conversation_index: int) -> int:
        """Return the index in `images` of an image that the user counted from the start of the conversation."""
        if conversation_index == -1:
            return len(self.images) - 1
        index = conversation_index - (self._earlier_image_count if len(self.images) == 1 else 0)
        if not 0 <= index < len(self.images):
            raise ProgramError(f"image {conversation_index + 1} is not among this question's images")
        return index


_MEASURED_SOURCES = (EvidenceSource.POSITION, EvidenceSource.COLOR)


def _is_color(value: str) -> bool:
    return get_attribute_type(value) == "color" and bool(get_base_colors(value))


def _score_color(probabilities: Any, value: str) -> float:
    """Return the probability that an object is `value`, given the `probabilities` of each color being its main one."""
    probability = sum(probabilities.get(name, 0.0) for name in get_base_colors(value))
    weight = probability * PLAUSIBLE_COLOR_COUNT
    return weight / (weight + 1 - probability)


def _score_description(described: list[ScoredObject], member: ScoredObject) -> float:
    """Return how well `member` matches a description, relative to the best of its detections `described`."""
    if not described:
        return 0.5
    probability = max((other.probability for other in described if is_same_object(member, other)), default=0.0)
    return 0.3 + 0.7 * probability / described[0].probability


def _score_relation(
    anchors: list[tuple[ScoredObject, float]], reliability: float, relation: str, role: str, member: ScoredObject
) -> float:
    """Return the probability that `member` is the `role` of `relation` with the weighted `anchors`.

    As far as the anchor was not located (`reliability`), the relation says nothing about `member`.
    """
    probability = 0.0
    for anchor, weight in anchors:
        is_anchor_itself = is_same_object(member, anchor) and are_compatible_nouns(member.name, anchor.name)
        if anchor.image == member.image and not is_anchor_itself:
            subject, other = (member, anchor) if role == "subject" else (anchor, member)
            probability += weight * geometry.score_relation(get_box(subject), relation, get_box(other))
    weight = min(1.0, 1.3 * reliability)
    return max(weight * probability + (1 - weight) * 0.5, MIN_CONSTRAINT_SCORE)


def _average_logits(first: float, second: float) -> float:
    return float(expit((compute_logit(first) + compute_logit(max(second, 0.01))) / 2))
