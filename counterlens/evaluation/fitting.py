"""Fits `auto`'s calibrators to the streams' scores on questions with known answers."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.model_selection import GroupKFold

from counterlens.agents.candidates import QuestionType
from counterlens.agents.decision import Calibrator, CandidateScores, decide
from counterlens.execution.values import EvidenceSource
from counterlens.graph.profile import Profile, get_calibrator_key

MIN_QUESTIONS = 20  # for a calibrator of its own
FOLD_COUNT = 3
MIN_SCALE = 0.05
PRIOR_STRENGTH = 3.0  # the precision of the normal prior that holds each coefficient near its generic value


@dataclass(frozen=True)
class Observation:
    """What the streams said about one question.

    Attributes:
        group: Identifies its image. Cross-validation keeps a group in one fold.
        scores: The candidates, with the log-probabilities of the image stream and of the evidence.
        correctness: The score, from 0 to 1, that each candidate would get as the answer.
        source: The source of the evidence, or None for the image stream alone.
        reliability: The reliability of the evidence.
        is_deciding: Whether these scores decided the answer. A glance that evidence followed did not.
    """

    group: Hashable
    scores: CandidateScores
    correctness: Sequence[float]
    source: EvidenceSource | None = None
    reliability: float = 0.0
    is_deciding: bool = True

    @property
    def calibrator_key(self) -> str:
        """The key of its calibrator in `Profile.direct` or `Profile.evidence`."""
        question_type = self.scores.question_type
        return str(question_type) if self.source is None else get_calibrator_key(question_type, self.source)


def fit_calibrators(observations: Sequence[Observation]) -> tuple[dict[str, Calibrator], dict[str, Calibrator]]:
    """Return `Profile.direct` and `Profile.evidence`, for the keys with at least `MIN_QUESTIONS` of `observations`."""
    observations_by_key = defaultdict(list)
    for observation in observations:
        observations_by_key[observation.calibrator_key].append(observation)
    direct: dict[str, Calibrator] = {}
    evidence: dict[str, Calibrator] = {}
    for key, group in sorted(observations_by_key.items()):
        # The questions that get no evidence are of other kinds than those that do, so they are preferred.
        deciding_group = [observation for observation in group if observation.is_deciding]
        group = deciding_group if len(deciding_group) >= MIN_QUESTIONS else group
        if len(group) >= MIN_QUESTIONS:
            calibrator = _fit_calibrator(group)
            coverage = round(_estimate_held_out_coverage(group), 3)
            (direct if group[0].source is None else evidence)[key] = calibrator.model_copy(
                update={"coverage": coverage}
            )
    return direct, evidence


def fit_softmax_weights(
    samples: Sequence[tuple[np.ndarray, np.ndarray]], prior: np.ndarray, bounds: Sequence[tuple] | None = None
) -> np.ndarray:
    """Return the weights of a conditional logit model, within `bounds`, under a normal prior with mean `prior`.

    Each of `samples` is the features [candidates, weights] of one question, and each candidate's target weight.
    """

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss = PRIOR_STRENGTH * np.square(weights - prior).sum() / 2
        gradient = PRIOR_STRENGTH * (weights - prior)
        for features, targets in samples:
            probabilities = softmax(features @ weights)
            loss -= targets @ np.log(probabilities + 1e-300)
            gradient += (targets.sum() * probabilities - targets) @ features
        return loss, gradient

    return minimize(compute_loss_and_gradient, prior, jac=True, method="L-BFGS-B", bounds=bounds).x


def _fit_calibrator(observations: Sequence[Observation]) -> Calibrator:
    first = observations[0]
    question_type = first.scores.question_type
    generic = Profile()
    if first.source is None:
        prior = generic.get_direct_calibrator(question_type)
    else:
        prior = generic.get_evidence_calibrator(question_type, first.source)
    samples = []
    for observation, sample_weight in zip(observations, _get_sample_weights(observations), strict=True):
        features = observation.scores.get_features(observation.reliability)
        targets = np.zeros(len(features))
        targets[: len(observation.correctness)] = observation.correctness
        if len(features) > len(observation.correctness):  # the outcome that no candidate is right
            targets[-1] = 1 - targets.max()
        if targets.any():
            samples.append((features, sample_weight * targets / targets.sum()))
    prior_weights = np.array([prior.scale, prior.scale * prior.weight, prior.bias])
    bounds = [(MIN_SCALE, None), (0, None), (None, None)]
    scale, evidence_scale, bias = fit_softmax_weights(samples, prior_weights, bounds).tolist()
    return Calibrator(scale=round(scale, 2), weight=round(evidence_scale / scale, 2), bias=round(bias, 2) + 0.0)


def _get_sample_weights(observations: Sequence[Observation]) -> np.ndarray:
    """Yes and no weigh alike, so that the bias undoes the model's habit and does not learn the sample's."""
    if observations[0].scores.question_type != QuestionType.BOOLEAN:
        return np.ones(len(observations))
    is_yes = np.array([each.correctness[each.scores.values.index(True)] for each in observations])
    yes_share = (is_yes.sum() + 1) / (len(is_yes) + 2)
    return (is_yes / yes_share + (1 - is_yes) / (1 - yes_share)) / 2


def _estimate_held_out_coverage(observations: Sequence[Observation]) -> float:
    """Return the ratio of accuracy to confidence on images that the calibrator was not fitted on, at most 1."""
    group_ids: dict[Hashable, int] = {}
    groups = [group_ids.setdefault(observation.group, len(group_ids)) for observation in observations]
    if len(group_ids) < FOLD_COUNT:
        return 1.0
    total_score = total_confidence = 1.0
    for training_indices, test_indices in GroupKFold(FOLD_COUNT).split(groups, groups=groups):
        calibrator = _fit_calibrator([observations[index] for index in training_indices])
        for index in test_indices:
            observation = observations[index]
            decision = decide(observation.scores, calibrator, observation.reliability)
            total_confidence += decision.confidence
            total_score += observation.correctness[observation.scores.values.index(decision.value)]
    return min(1.0, total_score / total_confidence)
