"""Runs a program step by step over a backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from counterlens.errors import ProgramError
from counterlens.execution.base import ExecutionBackend, MissingObjectError
from counterlens.execution.operators import OPERATORS, OperatorCall
from counterlens.execution.values import Hypotheses, ObjectSet, Value
from counterlens.programs.schema import ANY_OBJECT_NAME, SCENE, Step, ValueType
from counterlens.programs.verbalizer import get_step_noun, get_step_phrase


@dataclass(frozen=True)
class Execution:
    """The `values` of the steps of `program` that ran, and the `error` of the next step if that one could not."""

    program: Sequence[Step]
    values: tuple[Value, ...]
    error: ProgramError | None = None

    @property
    def missing(self) -> MissingObjectError | None:
        """The error, if the program stopped at a reference to an absent object."""
        return self.error if isinstance(self.error, MissingObjectError) else None

    def describe_error(self) -> str:
        """Return the failed step with its cause, or "" if every step ran."""
        return f"{self.program[len(self.values)]}: {self.error}" if self.error else ""


def run_program(
    program: Sequence[Step],
    backend: ExecutionBackend,
    hypotheses: Hypotheses | None = None,
    operators: Mapping[str, Callable[[OperatorCall], Value]] = OPERATORS,
) -> Execution:
    """Run each step of `program` on `backend`, until one fails.

    Args:
        program: The steps.
        backend: A scene graph or the visual tools.
        hypotheses: The answers that the image stream proposes, with their probabilities.
        operators: The operator of each function.
    """
    values: list[Value] = []
    for index, step in enumerate(program):
        inputs = tuple(values[input_index] for input_index in step.inputs)
        step_hypotheses = hypotheses if hypotheses and index == len(program) - 1 else {}
        try:
            if step.function not in operators:
                raise ProgramError("this function has no operator")
            value = operators[step.function](OperatorCall(backend, inputs, step, step_hypotheses))
        except ProgramError as error:
            return Execution(program, tuple(values), error)
        if isinstance(value, ObjectSet):
            value = replace(value, noun=get_step_noun(program, index), phrase=get_step_phrase(program, index))
        values.append(value)
    return Execution(program, tuple(values))


def has_presupposition(program: Sequence[Step]) -> bool:
    """Return whether `program` speaks of "the" object of some class, and so takes its presence for granted."""
    for step in program:
        if step.function in ("Filter", "Relate", "Exist", "Count"):
            continue
        referents = [index for index in step.inputs if program[index].signature.output is ValueType.OBJECTS]
        if any(get_step_noun(program, index) not in (SCENE, ANY_OBJECT_NAME) for index in referents):
            return True
    return False
