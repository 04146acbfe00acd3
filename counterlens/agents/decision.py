"""RED over candidate answers: log p(y | image, q) + λ · log p(y | rationale, q), calibrated."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat
from scipy.special import softmax

from counterlens.agents.candidates import QuestionType, get_value_key
from counterlens.agents.prediction import Prediction
from counterlens.execution.values import MIN_RELIABILITY
from counterlens.programs.inflection import singularize

# Neither stream can veto an answer: a candidate that a stream did not propose has this log-probability in it.
MIN_LOGPROB = math.log(1e-3)
OPEN_TYPES = (QuestionType.NUMBER, QuestionType.PHRASE)


class Calibrator(BaseModel):
    """Turns the two streams' log-probabilities into the probability that an answer is right.

    Attributes:
        scale: Multiplies the combined log-probabilities, as an inverse temperature.
        weight: λ, for fully reliable evidence.
        bias: For yes or no, the logit added to yes. For an open answer, the logit of no candidate being right.
        coverage: The probability that the question is answerable as planned.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    scale: NonNegativeFloat = 1.0
    weight: NonNegativeFloat = 0.0
    bias: float = 0.0
    coverage: float = Field(default=1.0, ge=0, le=1)


@dataclass(frozen=True)
class CandidateScores:
    """The candidate `values` of a question of `question_type`, with each stream's log-probability for them."""

    question_type: QuestionType
    values: list[Any]
    image_logprobs: np.ndarray
    rationale_logprobs: np.ndarray

    def get_features(self, reliability: float) -> np.ndarray:
        """Return the inputs [outcomes, 3] of a calibrator's scale, scale · weight and bias.

        An open answer has one more outcome than it has `values`: that none of them is right.
        """
        is_yes = [self.question_type == QuestionType.BOOLEAN and value is True for value in self.values]
        evidence_logprobs = _threshold_reliability(reliability) * self.rationale_logprobs
        features = np.stack([self.image_logprobs, evidence_logprobs, is_yes], axis=1)
        return np.vstack([features, [0, 0, 1]]) if self.question_type in OPEN_TYPES else features


@dataclass(frozen=True)
class Decision:
    """What was decided.

    Attributes:
        value: The answer.
        confidence: The probability that it is right.
        rationale_weight: The λ that was used.
        rationale_value: The answer that the rationale gives, if `value` overrules it. Otherwise None.
        stream_logprobs: The log-probability of `value` in the image stream and in the rationale stream.
    """

    value: Any
    confidence: float
    rationale_weight: float
    rationale_value: Any
    stream_logprobs: tuple[float, float]


def align_streams(prediction: Prediction, rationale: Mapping[Hashable, float]) -> CandidateScores:
    """Return the candidates of the image stream's `prediction` and of the `rationale` stream's probabilities.

    For an open answer, either stream may propose a candidate. A closed one has only those of `prediction`.
    """
    values_by_key: dict[Hashable, Any] = {}
    image_by_key: dict[Hashable, float] = {}
    is_open = prediction.question_type in OPEN_TYPES
    for value, logprob in prediction.logprobs.items():
        key = get_value_key(value) if is_open else value
        values_by_key.setdefault(key, value)
        image_by_key[key] = np.logaddexp(image_by_key.get(key, -math.inf), logprob)
    rationale_by_key: dict[Hashable, float] = {}
    for value, probability in sorted(rationale.items(), key=lambda item: -item[1]):
        key = get_value_key(value)
        is_proposal = key not in values_by_key and probability > math.exp(MIN_LOGPROB)
        is_inflection = key not in rationale_by_key and _is_inflection(value, values_by_key.get(key))
        if is_open and (is_proposal or is_inflection):  # the answer is worded as its rationale is
            values_by_key[key] = value
        rationale_by_key[key] = rationale_by_key.get(key, 0.0) + probability
    values = list(values_by_key.values())
    keys = list(map(get_value_key, values))
    image_logprobs = np.array([image_by_key.get(key, MIN_LOGPROB) for key in values_by_key])
    rationale_probabilities = np.array([rationale_by_key.get(key, 0.0) for key in keys])
    if not is_open:
        image_logprobs -= np.logaddexp.reduce(image_logprobs)
        rationale_probabilities = (rationale_probabilities + 1e-9) / (rationale_probabilities + 1e-9).sum()
    rationale_logprobs = np.log(rationale_probabilities.clip(math.exp(MIN_LOGPROB)))
    return CandidateScores(prediction.question_type, values, image_logprobs.clip(MIN_LOGPROB), rationale_logprobs)


def _is_inflection(first: Any, second: Any) -> bool:
    return isinstance(first, str) and isinstance(second, str) and singularize(first) == singularize(second)


def _threshold_reliability(reliability: float) -> float:
    """Return `reliability`, or 0 below `MIN_RELIABILITY`, where the rationale says that nothing was measured."""
    return reliability if reliability >= MIN_RELIABILITY else 0.0


def decide(scores: CandidateScores, calibrator: Calibrator, reliability: float = 1.0) -> Decision:
    """Return the best candidate of `scores` under `calibrator`. λ is the calibrator's weight times `reliability`."""
    coefficients = [calibrator.scale, calibrator.scale * calibrator.weight, calibrator.bias]
    logits = scores.get_features(reliability) @ coefficients
    weight = calibrator.weight * _threshold_reliability(reliability)
    is_direct = weight == 0 and scores.question_type != QuestionType.BOOLEAN
    index = 0 if is_direct else int(logits[: len(scores.values)].argmax())
    preferred_index = int(scores.rationale_logprobs.argmax())
    preference = scores.rationale_logprobs[preferred_index] - scores.rationale_logprobs[index]
    is_overruled = reliability >= MIN_RELIABILITY and preference > 0
    return Decision(
        value=scores.values[index],
        confidence=calibrator.coverage * float(softmax(logits)[index]),
        rationale_weight=weight,
        rationale_value=scores.values[preferred_index] if is_overruled else None,
        stream_logprobs=(float(scores.image_logprobs[index]), float(scores.rationale_logprobs[index])),
    )
