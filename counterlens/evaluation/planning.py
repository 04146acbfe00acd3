"""Metrics that compare predicted programs with reference programs."""

from collections.abc import Sequence
from typing import NamedTuple

from counterlens.programs.ontology import canonicalize_word, get_hypernym_path
from counterlens.programs.schema import Program, get_function_names

_COMMUTATIVE_FUNCTIONS = {"And", "Or", "Same", "Different", "Common", "Add"}


class ReferenceProgram(NamedTuple):
    """A `question` with its annotated `functions` and `program`."""

    question: str
    functions: tuple[str, ...]
    program: Program | None  # None if the annotation is not a well-formed program; no prediction matches it


def score_programs(programs: Sequence[Program], references: Sequence[ReferenceProgram]) -> dict[str, float]:
    """Return the percentages of `programs` that match `references` in functions, exactly, and up to equivalence."""
    match_counts = {"functions": 0, "exact": 0, "equivalent": 0}
    for program, reference in zip(programs, references, strict=True):
        match_counts["functions"] += get_function_names(program) == reference.functions
        match_counts["exact"] += program == reference.program
        match_counts["equivalent"] += reference.program is not None and are_equivalent(program, reference.program)
    percentages = {name: round(100 * count / max(len(programs), 1), 1) for name, count in match_counts.items()}
    return {"questions": len(programs)} | percentages


def are_equivalent(first: Program, second: Program) -> bool:
    """Return whether `first` and `second` are equal up to commutative operands, plurals and synonyms."""
    return _build_canonical_tree(first, len(first) - 1) == _build_canonical_tree(second, len(second) - 1)


def _build_canonical_tree(program: Program, index: int) -> tuple:
    step = program[index]
    arguments = [
        get_hypernym_path(argument)[0] if slot == "name" else canonicalize_word(argument)
        for slot, argument in zip(step.signature.args, step.args, strict=True)
    ]
    operands = [_build_canonical_tree(program, input_index) for input_index in step.inputs]
    if step.function in _COMMUTATIVE_FUNCTIONS or "comparative" in step.signature.args:
        operands.sort()
    return step.function, arguments, operands
