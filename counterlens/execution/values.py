"""The values that a program's steps produce. Each carries probabilities, so that steps compose."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from scipy.special import logit

from counterlens.images.boxes import Box

MIN_PROBABILITY = 1e-4
MIN_RELIABILITY = 0.2  # below this, a measurement is not stated as a finding
REFERENT_SHARPNESS = 3  # the exponent that turns membership probabilities into the weights of "the" object


class EvidenceSource(StrEnum):
    """The kind of measurement behind a value. Calibration is fitted for each."""

    PRESENCE = "presence"
    POSITION = "position"
    COLOR = "color"
    COUNT = "count"
    NAME = "name"
    TEXT = "text"
    MODEL = "model"  # questions to the answering model alone


@dataclass(frozen=True)
class Observation:
    """One statement about an image: its `text`, its `probability`, and the `box` in image number `image`."""

    text: str
    probability: float
    image: int = 0
    box: Box | None = None
    page: int | None = None


@dataclass(frozen=True)
class ScoredObject:
    """An object with the `probability` that it belongs to a set. `id` is its key in a scene graph."""

    name: str
    probability: float
    box: Box | None = None
    image: int = 0
    id: str = ""


@dataclass(frozen=True)
class ObjectSet:
    """The objects that a step selects.

    Attributes:
        objects: The candidates, each with its probability of being a member.
        noun: The head noun, such as "cars".
        phrase: The whole description, such as "red cars behind the bus".
    """

    objects: tuple[ScoredObject, ...]
    noun: str
    phrase: str

    @property
    def best_object(self) -> ScoredObject | None:
        """The most probable referent."""
        weighted_objects = self.get_referent_weights()
        return weighted_objects[0][0] if weighted_objects else None

    @property
    def max_probability(self) -> float:
        """The probability of the most probable member."""
        return max((member.probability for member in self.objects), default=0.0)

    def get_referent_weights(self) -> list[tuple[ScoredObject, float]]:
        """Return each object with the probability that "the `phrase`" means it, most probable first.

        Among equally probable objects, a speaker more often means a large one.
        """
        weights = []
        for member in self.objects:
            salience = member.box.area**0.5 if member.box else 1.0
            weights.append(member.probability**REFERENT_SHARPNESS * salience)
        total = sum(weights)
        if not total:
            return []
        weighted_objects = [(member, weight / total) for member, weight in zip(self.objects, weights, strict=True)]
        return sorted(weighted_objects, key=lambda item: -item[1])


@dataclass(frozen=True)
class Distribution[Outcome: Hashable]:
    """A probability for each outcome of a step: a truth value, a number or a text.

    Attributes:
        probabilities: The probability of each outcome. Outcomes that are not listed share the remainder.
        source: The kind of measurement behind it.
        reliability: From 0 to 1, the probability that the measurement was taken on the right objects.
        subject: The object that it was measured on, if there is one.
        members: For a count, the objects that were counted.
        observations: Statements that replace the default description of the step in a trace.
    """

    probabilities: Mapping[Outcome, float]
    source: EvidenceSource = EvidenceSource.MODEL
    reliability: float = 1.0
    subject: ScoredObject | None = None
    members: tuple[ScoredObject, ...] = ()
    observations: tuple[Observation, ...] = ()

    @property
    def mode(self) -> Outcome:
        """The most probable outcome."""
        return max(self.probabilities, key=self.probabilities.__getitem__)

    def get_probability(self, outcome: Outcome) -> float:
        """Return the probability of `outcome`, which is 0 if it is not listed."""
        return self.probabilities.get(outcome, 0.0)


Value = ObjectSet | Distribution
# The answers that the image stream proposes for a program's last step, with their probabilities.
Hypotheses = Mapping[Hashable, float]


def create_boolean(
    probability: float,
    source: EvidenceSource = EvidenceSource.MODEL,
    reliability: float = 1.0,
    subject: ScoredObject | None = None,
) -> Distribution[bool]:
    """Return the distribution of a truth value that is true with `probability`."""
    return Distribution({False: 1.0 - probability, True: float(probability)}, source, reliability, subject)


def normalize_weights[Outcome](weights: Iterable[tuple[Outcome, float]]) -> dict[Outcome, float]:
    """Return `weights` as probabilities. The weights of equal outcomes are added."""
    totals: dict[Outcome, float] = {}
    for outcome, weight in weights:
        totals[outcome] = totals.get(outcome, 0.0) + weight
    total = sum(totals.values())
    return {outcome: weight / total if total else 1 / len(totals) for outcome, weight in totals.items()}


def compute_logit(probability: float) -> float:
    """Return the logit of `probability`, which is clipped so that the result is finite."""
    return float(logit(min(max(probability, MIN_PROBABILITY), 1 - MIN_PROBABILITY)))
