"""Programs in postfix order, in which the functions and parameters alone determine each step's inputs.

A stack holds the types of the results that no step has consumed. It constrains which operation may be decoded next.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from counterlens.errors import ProgramError
from counterlens.programs.schema import (
    ANSWER_TYPES,
    OPEN_ENDED,
    SIGNATURES,
    Program,
    Step,
    ValueType,
    escape_choice_values,
    get_choice_signature,
    validate_program,
)

MAX_OPERATIONS = 12
MAX_CHOICE_VALUES = 6  # `plan_question` handles longer lists
_MAX_STACK_DEPTH = 2
_MAX_ARITHMETIC_STACK_DEPTH = 3  # as in a - (b + c)


class Operation(NamedTuple):
    """An overload of `function`, identified by its `slots`: Verify(value) or Verify(name, relation, role)."""

    function: str
    slots: tuple[str, ...]


Operations = tuple[Operation, ...]  # empty for the open-ended plan
TypeStack = tuple[ValueType, ...]

END = Operation("End", ())  # the first entry of every table of operations
FIND = Operation("Find", ("name",))
_OVERLOADS = [
    *((name, signature) for name, overloads in SIGNATURES.items() for signature in overloads),
    *(("Choose", get_choice_signature(value_count)) for value_count in range(3, MAX_CHOICE_VALUES + 1)),
]
# The table of a newly trained planner. A planner file stores its own, which may be a subset in another order.
OPERATIONS = (END, *dict.fromkeys(Operation(name, signature.args) for name, signature in _OVERLOADS))


def get_operation(function: str, parameter_count: int) -> Operation:
    """Return the first overload of `function` that has `parameter_count` slots, or raise `ProgramError`."""
    for operation in OPERATIONS[1:]:
        if operation.function == function and len(operation.slots) == parameter_count:
            return operation
    raise ProgramError(f"no function {function[:40]!r} takes {parameter_count} arguments")


@cache
def apply_operation(stack: TypeStack, operation: Operation) -> TypeStack | None:
    """Return `stack` after `operation`, or None if the operation's inputs are not on top of it."""
    for function, signature in _OVERLOADS:
        depth = len(stack) - len(signature.inputs)
        if Operation(function, signature.args) != operation or depth < 0 or stack[depth:] != signature.inputs:
            continue
        next_stack = (*stack[:depth], signature.output)
        is_arithmetic = set(next_stack) == {ValueType.NUMBER}
        if len(next_stack) <= (_MAX_ARITHMETIC_STACK_DEPTH if is_arithmetic else _MAX_STACK_DEPTH):
            return next_stack
    if operation.function == "Verify" and stack == (ValueType.BOOLEAN,):  # a second predicate on the same objects
        return (*stack, ValueType.BOOLEAN)
    return None


class OperationTable:
    """The `operations` that one planner can output. An operation's id is its index."""

    def __init__(self, operations: Operations) -> None:
        self.operations = operations
        self.ids = {operation: operation_id for operation_id, operation in enumerate(operations)}
        self.get_mask = cache(self._compute_mask)

    def _compute_mask(self, stack: TypeStack, remaining_steps: int, has_objects: bool = True) -> tuple[bool, ...]:
        """Return, for each operation, whether it leads from `stack` to a program within `remaining_steps`.

        `has_objects` is whether an earlier step returned objects, which Verify requires.
        """
        mask = [_is_complete(stack)]
        for operation in self.operations[1:]:
            is_possible = remaining_steps > 0 and (has_objects or operation.function != "Verify")
            next_stack = apply_operation(stack, operation) if is_possible else None
            mask.append(next_stack is not None and any(self.get_mask(next_stack, remaining_steps - 1)))
        return tuple(mask)


def is_well_formed(operations: Operations) -> bool:
    """Return whether `operations` are a complete program in postfix order, of at most `MAX_OPERATIONS` steps."""
    stack: TypeStack = ()
    for operation in operations:
        next_stack = apply_operation(stack, operation)
        if next_stack is None:
            return False
        stack = next_stack
    return len(operations) <= MAX_OPERATIONS and _is_complete(stack)


def _is_complete(stack: TypeStack) -> bool:
    return not stack or (len(stack) == 1 and stack[0] in ANSWER_TYPES)


def assemble_program(operations: Operations, parameters: Iterable[str]) -> Program:
    """Return the program that has `operations`, with `parameters` in their slots."""
    if not operations:
        return OPEN_ENDED
    if not is_well_formed(operations):
        raise ProgramError(f"{' '.join(function for function, _ in operations)}: not in postfix order")
    steps: list[Step] = []
    stack: TypeStack = ()
    unconsumed: list[int] = []
    remaining_parameters = iter(parameters)
    for operation in operations:
        stack = apply_operation(stack, operation) or ()
        inputs = unconsumed[len(stack) - 1 :]
        unconsumed[len(stack) - 1 :] = [len(steps)]
        if operation.function == "Verify" and not inputs:
            inputs = [_find_last_objects_step(steps)]
        args = tuple(islice(remaining_parameters, len(operation.slots)))
        if set(operation.slots) == {"value"}:
            args = escape_choice_values(args)
        steps.append(Step(function=operation.function, args=args, inputs=tuple(inputs)))
    return validate_program(steps)


def disassemble_program(program: Program) -> tuple[Operations, tuple[str, ...]]:
    """Return the operations and parameters of `program`. The inverse of `assemble_program`."""
    if program == OPEN_ENDED:
        return (), ()
    operations = tuple(Operation(step.function, step.signature.args) for step in program)
    return operations, tuple(argument for step in program for argument in step.args)


def get_slots(operations: Operations) -> list[str]:
    """Return the parameter slots of all `operations`, in order."""
    return [slot for operation in operations for slot in operation.slots]


def _find_last_objects_step(steps: Sequence[Step]) -> int:
    indices = [index for index, step in enumerate(steps) if step.signature.output is ValueType.OBJECTS]
    if not indices:
        raise ProgramError("Verify needs an earlier step that gives objects")
    return indices[-1]
