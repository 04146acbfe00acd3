"""Words a decided value. The text is composed, not generated, so it always states the value."""

from typing import Any

from counterlens.agents.candidates import CandidateSet
from counterlens.programs.schema import SCENE, Program, ValueType, get_arguments
from counterlens.programs.verbalizer import format_value, state_step_value

# The functions whose result makes a natural sentence about the question's own words.
SENTENCE_FUNCTIONS = {"Exist", "Verify", "Count", "Same", "Different", "Choose", "Query"}
SENTENCE_ATTRIBUTES = {"color", "hposition", "vposition"}


def format_answer(value: Any, candidates: CandidateSet, program: Program, brief: bool) -> str:
    """Return the answer text for `value`.

    Args:
        value: What was decided.
        candidates: The allowed answers. A lettered option is answered with its letter too.
        program: The program that covers the question, or () if none does.
        brief: Return the value alone, and not a sentence.
    """
    short_answer = format_value(value)
    if value in candidates.choices and candidates.labels:
        return f"{candidates.labels[candidates.choices.index(value)]}. {value}"
    if candidates.is_closed:
        return str(value)
    if brief:
        return short_answer
    if not _has_sentence(program, value):
        return short_answer if short_answer.endswith((".", "!", "?")) else f"{short_answer}."
    sentence = state_step_value(program, len(program) - 1, value)
    if isinstance(value, bool):
        return f"{short_answer}, {sentence[0].lower()}{sentence[1:]}"
    return sentence


def _has_sentence(program: Program, value: Any) -> bool:
    """Return whether the last step of `program` can state `value` about objects that the question names."""
    if not program or program[-1].function not in SENTENCE_FUNCTIONS:
        return False
    step = program[-1]
    expected_type = {ValueType.BOOLEAN: bool, ValueType.NUMBER: int}.get(step.signature.output, str)
    if type(value) is not expected_type or {"thing", SCENE} & set(get_arguments(program, "name")):
        return False
    return step.function != "Query" or step.args[0] in SENTENCE_ATTRIBUTES
