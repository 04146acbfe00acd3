"""Reads the state of a turn that release 0.1.0 checkpointed, so that it can be resumed or redone."""

from typing import Any

from scipy.special import softmax

from counterlens.agents.candidates import QuestionType, parse_value
from counterlens.execution.values import EvidenceSource
from counterlens.graph.state import STEPS, State, Update, create_empty_result

_SOURCES_BY_FORM = {
    "exists": EvidenceSource.PRESENCE,
    "side": EvidenceSource.POSITION,
    "is there": EvidenceSource.POSITION,
    "color": EvidenceSource.COLOR,
    "which value": EvidenceSource.COLOR,
    "has value": EvidenceSource.COLOR,
    "number": EvidenceSource.COUNT,
}


def migrate_state(state: State) -> Update:
    """Return the update that brings `state` to the current layout. It is empty for a current state."""
    if "tool_errors" in state:
        return {}
    released: Any = state
    update = {key: value for key, value in create_empty_result().items() if key not in state}
    update |= {"choices": [], "glance": None, "evidence": []}
    glance = released.get("glance")
    if not (glance and released.get("evidence") and state["writer"] == STEPS):
        return update
    # That release kept one score for each option of a closed question, in `glance` and in `evidence`.
    values = [parse_value(option) for option in glance["options"]]
    types = {bool: QuestionType.BOOLEAN, int: QuestionType.NUMBER}
    question_type = types.get(type(values[0]), QuestionType.CHOICE if len(values) == 2 else QuestionType.PHRASE)
    candidates = sorted(map(list, zip(values, glance["scores"], strict=True)), key=lambda candidate: -candidate[1])
    update["glance"] = glance | {"question_type": str(question_type), "candidates": candidates, "prompt_tokens": None}
    update["question_plan"] = {
        "question": state["question"],
        "choices": values if question_type == QuestionType.CHOICE else [],
        "choice_labels": [],
        "subquestions": [],
        "skip_reason": "",
        "image_filter": "",
    }
    update["execution"] = {
        "sentences": state["rationale"],
        "candidates": list(map(list, zip(values, softmax(released["evidence"]).tolist(), strict=True))),
        "source": str(_SOURCES_BY_FORM.get(glance["form"], EvidenceSource.MODEL)),
        "reliability": 1.0,
    }
    return update
