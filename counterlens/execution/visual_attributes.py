"""Measures the attributes of detected objects: their names, colors, positions and the rest."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from counterlens.errors import ProgramError
from counterlens.execution.geometry import score_position
from counterlens.execution.tools.base import ObjectDetector
from counterlens.execution.tools.calibration import TOOL_CALIBRATION
from counterlens.execution.tools.color import COLOR_NAMES, get_base_colors, predict_color
from counterlens.execution.tools.crop import crop_image, has_hidden_detail
from counterlens.execution.tools.vqa import QuestionTool
from counterlens.execution.values import Distribution, EvidenceSource, Hypotheses, ScoredObject, normalize_weights
from counterlens.execution.visual_objects import VisualObjectSet, detect_objects, get_box
from counterlens.images.loading import ImageInput
from counterlens.programs.inflection import is_countable, is_plural, pluralize, singularize
from counterlens.programs.ontology import (
    ATTRIBUTES,
    canonicalize_word,
    get_attribute_type,
    get_category,
    get_category_members,
    get_hypernym_path,
    is_kind_of,
    is_known_word,
)
from counterlens.programs.predicates import POSITIONS
from counterlens.programs.schema import ANY_OBJECT_NAME, SCENE
from counterlens.programs.verbalizer import get_copula, is_object_noun

COLOR_IMAGE_EDGE = 1536
MAX_MEASURED_OBJECTS = 4
MIN_HYPOTHESIS_PROBABILITY = 1e-3
MIN_DETECTION_PROBABILITY = 0.02
CLOSE_UP_MARGIN = 0.5
CLOSE_UP_MIN_PROBABILITY = 0.5
# The factor on a value of another attribute ("large" for a shape), and on a word that the ontology does not know.
WRONG_TYPE_WEIGHT = 0.01
UNKNOWN_TYPE_WEIGHT = 0.5
LOCATION_ATTRIBUTES = {"place", "room", "location"}
OVERLAPPING_ATTRIBUTES = [LOCATION_ATTRIBUTES, {"activity", "pose"}, {"height", "length", "size"}]


class AttributeReader:
    """Measures attributes in `images`, with `detector`, the pixels, and `questions` to the model if there is one."""

    def __init__(self, images: Sequence[ImageInput], detector: ObjectDetector, questions: QuestionTool | None) -> None:
        self._images = images
        self._detector = detector
        self._questions = questions
        self._pixel_colors: dict[tuple[int, tuple[float, ...]], dict[str, float]] = {}

    def query(self, objects: VisualObjectSet, attribute: str, hypotheses: Hypotheses) -> Distribution[str]:
        """Return the value of `attribute` for the referent of `objects`. `hypotheses` are the model's proposals."""
        attribute = canonicalize_word(attribute)
        text_hypotheses = {text: weight for text, weight in hypotheses.items() if isinstance(text, str)}
        if attribute in POSITIONS:
            weights = [(side, self.measure_position(objects, side)) for side in POSITIONS[attribute]]
            return Distribution(dict(weights), EvidenceSource.POSITION, objects.reliability, objects.best_object)
        if attribute == "color":
            return self.query_color(objects, text_hypotheses)
        if attribute in ("name", "type") and objects.noun != SCENE:
            return self._query_name(objects, text_hypotheses)
        return self._query_model(objects, attribute, text_hypotheses)

    def measure_position(self, objects: VisualObjectSet, position: str) -> float:
        """Return the probability that the referent of `objects` is at `position` in its image."""
        weights = objects.get_referent_weights()
        return sum(weight * score_position(get_box(member), position) for member, weight in weights) if weights else 0.5

    def measure_pixel_colors(self, member: ScoredObject) -> dict[str, float]:
        """Return the probability of each color name for the pixels of `member`."""
        key = member.image, tuple(get_box(member))
        if key not in self._pixel_colors:
            self._pixel_colors[key] = predict_color(
                self._images[member.image].decode(COLOR_IMAGE_EDGE), get_box(member)
            )
        return self._pixel_colors[key]

    def query_color(self, objects: VisualObjectSet, hypotheses: dict[str, float]) -> Distribution[str]:
        """Return the color of the referent of `objects`, from its pixels and the model's view of it."""
        probabilities = _apply_weights(self.compute_color_features(objects, hypotheses), "color_query")
        return Distribution(probabilities, EvidenceSource.COLOR, 1.0, objects.best_object)

    def compute_color_features(self, objects: VisualObjectSet, hypotheses: dict[str, float]) -> dict[str, list[float]]:
        """Return for each candidate color the inputs of the "color_query" weights."""
        view, is_close_up = self.select_view(objects)
        if self._questions and (is_close_up or not hypotheses):
            question = _build_attribute_question(objects, "color", is_close_up)
            model_probabilities = self._questions.ask_choice(view, question, COLOR_NAMES)
        else:
            model_probabilities = hypotheses
        referents = objects.get_referent_weights()[:MAX_MEASURED_OBJECTS]
        pixel_probabilities = normalize_weights(
            (name, weight * probability)
            for member, weight in referents
            for name, probability in self.measure_pixel_colors(member).items()
        )
        features = {}
        for candidate in dict.fromkeys([*hypotheses, *COLOR_NAMES]):
            base_colors = get_base_colors(candidate)
            # A description such as "red and white" is supported by the share of each color that it names.
            shares = [pixel_probabilities.get(name, 0.0) for name in base_colors] or [0.0]
            pixel_probability = min(len(shares) * math.prod(shares) ** (1 / len(shares)), 1.0)
            features[candidate] = [
                math.log(model_probabilities.get(candidate, 0.0) + MIN_HYPOTHESIS_PROBABILITY),
                objects.reliability * math.log(pixel_probability + 0.01),
                objects.reliability * pixel_probability,
            ]
        return features

    def compute_name_features(self, objects: VisualObjectSet, hypotheses: dict[str, float]) -> dict[str, list[float]]:
        """Return for each candidate name the inputs of the "name_query" weights.

        The candidates are the model's `hypotheses` and the detector's labels. A word that the ontology does not know
        is neither favored nor rejected by the type check.
        """
        located = self._locate_names(objects, hypotheses)
        hypothesis_classes = {_get_class(name) for name in hypotheses}
        labels = [name for name in located if _get_class(name) not in hypothesis_classes]
        question_words = f" {' '.join(map(singularize, objects.phrase.split()))} "
        features = {}
        for name in [*hypotheses, *labels]:
            detection = located.get(singularize(name))
            is_expected_type = any(is_kind_of(name, category) for category in objects.categories)
            is_other_type = bool(objects.categories) and not is_expected_type and is_known_word(name)
            features[name] = [
                math.log(hypotheses.get(name, 0.0) + MIN_HYPOTHESIS_PROBABILITY),
                math.log((detection.probability if detection else 0.0) + MIN_DETECTION_PROBABILITY),
                float(is_expected_type),
                float(is_other_type),
                float(bool(get_attribute_type(name)) and not get_category(name)),
                float(f" {singularize(name)} " in question_words),
                float(len(get_category_members(name)) > 0),
            ]
        return features

    def select_view(self, objects: VisualObjectSet) -> tuple[ImageInput, bool]:
        """Return the image to ask about the referent of `objects`, and whether it is a close-up.

        A close-up is taken where shrinking the image for the model would hide the referent's detail.
        """
        image = self._images[objects.best_image]
        member = objects.best_object
        if not (self._questions and member and member.box and member.probability > CLOSE_UP_MIN_PROBABILITY):
            return image, False
        edge = self._questions.get_image_edge(image)
        if not has_hidden_detail(image, member.box, edge):
            return image, False
        return crop_image(image, member.box, CLOSE_UP_MARGIN, edge), True

    def _query_name(self, objects: VisualObjectSet, hypotheses: dict[str, float]) -> Distribution[str]:
        features = self.compute_name_features(objects, hypotheses)
        if not features:
            return self._query_model(objects, "kind", {})
        probabilities = _apply_weights(features, "name_query")
        names = [(_match_number(name, objects.noun), probability) for name, probability in probabilities.items()]
        distribution = Distribution(normalize_weights(names), EvidenceSource.NAME)
        name = distribution.mode
        return replace(distribution, subject=self._locate_names(objects, {name: 1.0}).get(singularize(name)))

    def _locate_names(self, objects: VisualObjectSet, hypotheses: dict[str, float]) -> dict[str, ScoredObject]:
        """Return for each proposed or detected name its best detection under the constraints of `objects`."""
        members = [name for category in objects.categories for name in get_category_members(category)]
        phrases = list(dict.fromkeys([*map(singularize, hypotheses), *members]))
        located: dict[str, ScoredObject] = {}
        for detection in detect_objects(self._detector, self._images, objects.images, phrases):
            best_so_far = (
                located[detection.name].probability if detection.name in located else MIN_DETECTION_PROBABILITY
            )
            if detection.probability <= best_so_far:
                continue
            probability = detection.probability * objects.score_constraints(detection)
            if probability > best_so_far:
                located[detection.name] = replace(detection, probability=probability)
        return located

    def _query_model(self, objects: VisualObjectSet, attribute: str, hypotheses: dict[str, float]) -> Distribution[str]:
        view, is_close_up = self.select_view(objects)
        has_wrong_type = bool(hypotheses) and _score_value_type(next(iter(hypotheses)), attribute) == WRONG_TYPE_WEIGHT
        if is_close_up or has_wrong_type or not hypotheses:  # the plain question leaves less to misunderstand
            if not self._questions:
                raise ProgramError(f"no tool measures the {attribute}")
            question = _build_attribute_question(objects, attribute, is_close_up)
            if attribute in ATTRIBUTES and not hypotheses:
                hypotheses = self._questions.ask_choice(view, question, ATTRIBUTES[attribute])
            else:
                answer, probability = self._questions.ask_open(view, question)
                hypotheses = hypotheses | {answer: hypotheses.get(answer, 0.0) + probability}
        weights = [(text, weight * _score_value_type(text, attribute)) for text, weight in hypotheses.items()]
        return Distribution(normalize_weights(weights), EvidenceSource.MODEL, 1.0, objects.best_object)


def _apply_weights(features: dict[str, list[float]], calibration_name: str) -> dict[str, float]:
    logits = np.array(list(features.values())) @ TOOL_CALIBRATION[calibration_name]
    return dict(zip(features, softmax(logits).tolist(), strict=True))


def _match_number(name: str, noun: str) -> str:
    """Return `name` in the grammatical number in which the question asks for it: "which animals" are "cows"."""
    if noun == ANY_OBJECT_NAME or not is_countable(noun) or not is_known_word(name):
        return name
    return pluralize(name) if is_plural(noun) else singularize(name)


def _get_class(name: str) -> str:
    return get_hypernym_path(name)[0]


def _build_attribute_question(objects: VisualObjectSet, attribute: str, is_close_up: bool) -> str:
    """A close-up shows the referent alone, so the words that picked it out no longer apply."""
    return f"What {attribute} {get_copula(objects.noun)} the {objects.noun if is_close_up else objects.phrase}?"


def _score_value_type(text: str, attribute: str) -> float:
    """Return how well `text` fits as a value of `attribute`."""
    value_type = get_attribute_type(text)
    if attribute not in ATTRIBUTES or value_type == attribute:
        return 1.0
    if value_type is None and is_object_noun(text) and attribute not in LOCATION_ATTRIBUTES:
        return WRONG_TYPE_WEIGHT
    if value_type is None or any({value_type, attribute} <= group for group in OVERLAPPING_ATTRIBUTES):
        return UNKNOWN_TYPE_WEIGHT
    return WRONG_TYPE_WEIGHT
