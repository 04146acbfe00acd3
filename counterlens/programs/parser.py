"""Parses the paper's program notation: `Find(frog), Filter(green), Count()`."""

import re

from counterlens.errors import ProgramError
from counterlens.programs.schema import (
    MAX_STEPS,
    SIGNATURES,
    Program,
    Step,
    ValueType,
    find_signature,
    validate_program,
)

_CALL_PATTERN = re.compile(r"([A-Za-z]{1,20}) ?\(([^()]{0,300})\)")
_MAX_TEXT_LENGTH = 400 * MAX_STEPS
_FUNCTION_NAMES = {name.lower(): name for name in SIGNATURES}


def parse_program(text: str) -> Program:
    """Parse `text`, or raise `ProgramError`. Inputs are implicit: a step consumes the latest unconsumed results."""
    if len(text) > _MAX_TEXT_LENGTH or re.search(r"[\w()]", _CALL_PATTERN.sub("", text)):
        raise ProgramError(f"not a program such as Find(frog), Count(): {text[:60]!r}")
    steps: list[Step] = []
    unconsumed: list[int] = []
    for name, argument_text in _CALL_PATTERN.findall(text):
        args = tuple(argument.strip() for argument in argument_text.split(",") if argument.strip())
        step = _resolve_step(_FUNCTION_NAMES.get(name.lower(), name), args, steps, unconsumed)
        unconsumed = [index for index in unconsumed if index not in step.inputs]
        unconsumed.append(len(steps))
        steps.append(step)
    return validate_program(steps)


def _resolve_step(function: str, args: tuple[str, ...], steps: list[Step], unconsumed: list[int]) -> Step:
    # In "Verify(red), Verify(round), And()", both Verify steps read the same objects.
    object_steps = [index for index, step in enumerate(steps) if step.signature.output is ValueType.OBJECTS]
    for candidates in (unconsumed, object_steps[-1:]):
        for overload in SIGNATURES.get(function, []):
            inputs = tuple(candidates[-len(overload.inputs) :] if overload.inputs else ())
            signature = find_signature(function, args, len(overload.inputs))
            input_types = tuple(steps[index].signature.output for index in inputs)
            if signature and input_types == signature.inputs:
                return Step(function=function, args=args, inputs=inputs)
    raise ProgramError(f"no function fits {function}({', '.join(args)}) as step {len(steps)}")
