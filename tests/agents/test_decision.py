import numpy as np
import pytest

from counterlens.agents.candidates import QuestionType
from counterlens.agents.decision import Calibrator, CandidateScores, decide
from counterlens.execution.values import MIN_RELIABILITY

SCORES = CandidateScores(QuestionType.NUMBER, [3, 0, 1], np.log([0.6, 0.3, 0.001]), np.log([0.001, 0.12, 0.88]))


@pytest.mark.parametrize("weight", [0.5, 2, 50])
def test_evidence_below_min_reliability_does_not_change_the_answer(weight):
    decision = decide(SCORES, Calibrator(weight=weight), MIN_RELIABILITY / 2)
    assert decision == decide(SCORES, Calibrator(weight=0), 0)
    assert (decision.value, decision.rationale_weight) == (3, 0)


def test_reliable_evidence_with_a_large_weight_decides_the_answer():
    decision = decide(SCORES, Calibrator(weight=50), 1)
    assert (decision.value, decision.rationale_value) == (1, None)
