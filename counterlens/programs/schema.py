"""Reasoning programs. A program is data: steps that name a function, its arguments and earlier steps."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, TypeAdapter, ValidationError

from counterlens.errors import ProgramError, format_error
from counterlens.programs.inflection import get_article

MAX_STEPS = 32
SCENE = "scene"  # Find(scene) is the whole image
ANY_OBJECT_NAME = "thing"
LAST_IMAGE = "last image"  # Filter(last image) and Filter(image 2) keep the objects of one of several images
ROLES = ("subject", "object")  # the role of the named entity in a relation


class ValueType(Enum):
    """The type of a step's result. The values are used in error messages."""

    OBJECTS = "objects"
    BOOLEAN = "yes or no"
    NUMBER = "a number"
    TEXT = "text"
    SERIES = "labeled numbers"


ANSWER_TYPES = (ValueType.BOOLEAN, ValueType.NUMBER, ValueType.TEXT)  # the types that can end a program


class Signature(NamedTuple):
    """One overload of a function: the slot names of its `args`, the types of its `inputs`, and its `output` type."""

    args: tuple[str, ...]
    inputs: tuple[ValueType, ...]
    output: ValueType


_ONE_SET = (ValueType.OBJECTS,)
_TWO_SETS = (ValueType.OBJECTS, ValueType.OBJECTS)
_TWO_BOOLEANS = (ValueType.BOOLEAN, ValueType.BOOLEAN)
_TWO_NUMBERS = (ValueType.NUMBER, ValueType.NUMBER)
_ONE_SERIES = (ValueType.SERIES,)
_RELATION_SLOTS = ("name", "relation", "role")

SIGNATURES: dict[str, list[Signature]] = {
    "Find": [Signature(("name",), (), ValueType.OBJECTS)],
    "Filter": [Signature(("value",), _ONE_SET, ValueType.OBJECTS)],
    "Relate": [Signature(_RELATION_SLOTS, _ONE_SET, ValueType.OBJECTS)],
    "Query": [Signature(("attribute",), _ONE_SET, ValueType.TEXT)],
    "Verify": [
        Signature(("value",), _ONE_SET, ValueType.BOOLEAN),
        Signature(_RELATION_SLOTS, _ONE_SET, ValueType.BOOLEAN),
    ],
    "Exist": [Signature((), _ONE_SET, ValueType.BOOLEAN)],
    "Choose": [
        Signature(("value", "value"), _ONE_SET, ValueType.TEXT),  # or more values: see `get_choice_signature`
        Signature(("name", "relation", "relation", "role"), _ONE_SET, ValueType.TEXT),
        Signature(("comparative",), _TWO_SETS, ValueType.TEXT),
    ],
    "Same": [
        Signature(("attribute",), _TWO_SETS, ValueType.BOOLEAN),
        Signature(("attribute",), _ONE_SET, ValueType.BOOLEAN),
    ],
    "Different": [
        Signature(("attribute",), _TWO_SETS, ValueType.BOOLEAN),
        Signature(("attribute",), _ONE_SET, ValueType.BOOLEAN),
    ],
    "Common": [Signature((), _TWO_SETS, ValueType.TEXT)],
    "And": [Signature((), _TWO_BOOLEANS, ValueType.BOOLEAN)],
    "Or": [Signature((), _TWO_BOOLEANS, ValueType.BOOLEAN)],
    "Count": [Signature((), _ONE_SET, ValueType.NUMBER)],
    "Compare": [Signature(("comparison",), _TWO_NUMBERS, ValueType.BOOLEAN)],
    "Add": [Signature((), _TWO_NUMBERS, ValueType.NUMBER)],
    "Subtract": [Signature((), _TWO_NUMBERS, ValueType.NUMBER)],
    "Lookup": [Signature(("relation",), _ONE_SET, ValueType.TEXT)],
    "Describe": [Signature((), _ONE_SET, ValueType.TEXT)],
    "Number": [Signature(("literal",), (), ValueType.NUMBER)],
    "Read": [Signature(("label",), (), ValueType.TEXT)],
    "ReadNumber": [Signature(("label",), (), ValueType.NUMBER)],
    "ReadSeries": [Signature(("label",), (), ValueType.SERIES)],
    "Multiply": [Signature((), _TWO_NUMBERS, ValueType.NUMBER)],
    "Divide": [Signature((), _TWO_NUMBERS, ValueType.NUMBER)],
    "Difference": [Signature((), _TWO_NUMBERS, ValueType.NUMBER)],  # absolute, unlike Subtract
    "Aggregate": [Signature(("statistic",), _ONE_SERIES, ValueType.NUMBER)],
    "ArgMax": [Signature((), _ONE_SERIES, ValueType.TEXT)],
    "ArgMin": [Signature((), _ONE_SERIES, ValueType.TEXT)],
    "Keep": [Signature(("bound",), (ValueType.SERIES, ValueType.NUMBER), ValueType.SERIES)],
}
_SIGNATURES_BY_ARITY = {
    (name, len(signature.args), len(signature.inputs)): signature
    for name, overloads in SIGNATURES.items()
    for signature in overloads
}
# The functions of printed text and stated numbers, which a scene graph does not contain.
TEXT_FUNCTIONS = frozenset(
    {
        "Number",
        "Read",
        "ReadNumber",
        "ReadSeries",
        "Multiply",
        "Divide",
        "Difference",
        "Aggregate",
        "ArgMax",
        "ArgMin",
        "Keep",
    }
)
COMPARISONS = ("more", "fewer", "equal", "at least", "at most")
STATISTICS = ("sum", "mean", "median", "mode", "range", "max", "min", "count")
CLOSED_ARGUMENTS = {"role": ROLES, "comparison": COMPARISONS, "bound": COMPARISONS, "statistic": STATISTICS}
_IMAGE_FILTER_PATTERN = re.compile(r"image ([1-9]\d{0,3})")


@lru_cache(maxsize=64)
def get_choice_signature(value_count: int) -> Signature:
    """Return the overload of Choose that selects one of `value_count` values."""
    return Signature(("value",) * value_count, _ONE_SET, ValueType.TEXT)


def find_signature(function: str, args: Sequence[str], input_count: int) -> Signature | None:
    """Return the overload of `function` that takes `args` and `input_count` inputs, or None.

    A Choose with four arguments selects between two relations if the last is a role, and among four values otherwise.
    """
    if function == "Choose" and input_count == 1 and len(args) > 2 and not (len(args) == 4 and args[-1] in ROLES):
        return get_choice_signature(len(args))
    return _SIGNATURES_BY_ARITY.get((function, len(args), input_count))


def escape_choice_values(values: Sequence[str]) -> tuple[str, ...]:
    """Return `values` as the arguments of a Choose. A fourth and last value that spells a role gets an article."""
    if len(values) == 4 and values[-1] in ROLES:
        return (*values[:-1], get_article(values[-1]) + values[-1])
    return tuple(values)


def parse_image_filter(value: str) -> int | None:
    """Return the list index of the image that the Filter argument `value` names: 1 for "image 2", -1 for the last."""
    if value == LAST_IMAGE:
        return -1
    match = _IMAGE_FILTER_PATTERN.fullmatch(value)
    return int(match[1]) - 1 if match else None


class Step(BaseModel):
    """A call of `function` with the literal `args`, on the results of the earlier steps at the indices `inputs`."""

    model_config = ConfigDict(frozen=True)

    function: str
    args: tuple[str, ...] = ()
    inputs: tuple[int, ...] = ()

    @property
    def signature(self) -> Signature:
        """The overload that the step calls. Raises `ProgramError` if there is none."""
        if signature := find_signature(self.function, self.args, len(self.inputs)):
            return signature
        raise ProgramError(
            f"no function {self.function[:40]!r} takes {len(self.args)} arguments and {len(self.inputs)} inputs"
        )

    def __str__(self) -> str:
        return f"{self.function}({', '.join(self.args)})"


def validate_program(steps: Iterable[Step]) -> Program:
    """Return `steps` as a program. Raise `ProgramError` unless they type-check and the last returns an answer."""
    program = tuple(steps)
    _check_length(len(program))
    for index, step in enumerate(program):
        for input_index, input_type in zip(step.inputs, step.signature.inputs, strict=True):
            if not 0 <= input_index < index or program[input_index].signature.output is not input_type:
                raise ProgramError(f"step {index}, {step}, needs an earlier step that gives {input_type.value}")
        for slot, value in zip(step.signature.args, step.args, strict=True):
            if not value.strip() or value not in CLOSED_ARGUMENTS.get(slot, (value,)):
                raise ProgramError(f"step {index}, {step}: {value!r} is not a {slot}")
    if program[-1].signature.output not in ANSWER_TYPES:
        raise ProgramError(f"the last step, {program[-1]}, gives no answer")
    return program


def _check_length(step_count: int) -> None:
    if not 0 < step_count <= MAX_STEPS:
        raise ProgramError(f"a program has 1 to {MAX_STEPS} steps, not {step_count}")


Program = Annotated[tuple[Step, ...], AfterValidator(validate_program)]
_PROGRAM_ADAPTER: TypeAdapter[Program] = TypeAdapter(Program)

OPEN_ENDED: Program = (Step(function="Find", args=(SCENE,)), Step(function="Describe", inputs=(0,)))


def program_from_json(steps: Any) -> Program:
    """Validate the JSON value `steps` as a program, or raise `ProgramError`."""
    if isinstance(steps, list):
        _check_length(len(steps))
    try:
        return _PROGRAM_ADAPTER.validate_python(steps)
    except ValidationError as error:
        raise ProgramError(f"not a program: {format_error(error)}") from error


def program_to_json(program: Program) -> list[dict[str, Any]]:
    """Return `program` as a JSON value."""
    return [step.model_dump(mode="json") for step in program]


def format_program(program: Program, separator: str = " → ") -> str:
    """Return `program` in the paper's notation, with `separator` between its steps."""
    return separator.join(map(str, program))


def get_function_names(program: Program) -> tuple[str, ...]:
    """Return the function of each step of `program`."""
    return tuple(step.function for step in program)


def get_arguments(program: Sequence[Step], *slots: str) -> list[str]:
    """Return the arguments of `program` that fill any of `slots`, in order."""
    return [
        value for step in program for slot, value in zip(step.signature.args, step.args, strict=True) if slot in slots
    ]


def get_entity_names(program: Program) -> list[str]:
    """Return the distinct entity names in `program`, without the scene and the wildcard."""
    names = get_arguments(program, "name")
    return list(dict.fromkeys(name for name in names if name not in (SCENE, ANY_OBJECT_NAME)))


def append_step(steps: Sequence[Step], function: str, *args: str) -> tuple[Step, ...]:
    """Return `steps`, followed by `function` with `args` on the last step's result."""
    return (*steps, Step(function=function, args=args, inputs=(len(steps) - 1,) if steps else ()))


def start_program(name: str) -> tuple[Step, ...]:
    """Return the single step Find(`name`)."""
    return append_step((), "Find", name)


def join_branches(left: Sequence[Step], right: Sequence[Step], function: str, *args: str) -> tuple[Step, ...]:
    """Return `left` and `right`, followed by `function` with `args` on the results of both."""
    shifted_steps = [_map_inputs(step, range(len(left), len(left) + len(right))) for step in right]
    inputs = len(left) - 1, len(left) + len(right) - 1
    return (*left, *shifted_steps, Step(function=function, args=args, inputs=inputs))


def append_conjunction(steps: Sequence[Step], first: str, second: str) -> tuple[Step, ...]:
    """Return `steps`, followed by steps that verify the values `first` and `second` on the last step's objects."""
    last_index = len(steps) - 1
    verify_steps = [Step(function="Verify", args=(value,), inputs=(last_index,)) for value in (first, second)]
    return (*steps, *verify_steps, Step(function="And", inputs=(last_index + 1, last_index + 2)))


def extract_branch(program: Sequence[Step], index: int) -> tuple[Step, ...]:
    """Return the step of `program` at `index`, after the steps that it depends on."""
    required = {index}
    for step_index in range(index, -1, -1):
        if step_index in required:
            required.update(program[step_index].inputs)
    new_indices = {old_index: new_index for new_index, old_index in enumerate(sorted(required))}
    return tuple(_map_inputs(program[old_index], new_indices) for old_index in new_indices)


def replace_step(program: Sequence[Step], index: int, branch: Sequence[Step]) -> tuple[Step, ...]:
    """Return `program` with `branch` in place of the step at `index`, which has no inputs."""
    branch_indices = range(index, index + len(branch))
    new_indices = [*range(index), *range(branch_indices[-1], len(program) + len(branch) - 1)]
    return (
        *program[:index],
        *(_map_inputs(step, branch_indices) for step in branch),
        *(_map_inputs(step, new_indices) for step in program[index + 1 :]),
    )


def _map_inputs(step: Step, new_indices: Sequence[int] | dict[int, int]) -> Step:
    return step.model_copy(update={"inputs": tuple(new_indices[index] for index in step.inputs)})
