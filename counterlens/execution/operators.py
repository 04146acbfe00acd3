"""The function pool: each operator computes one step's value from its inputs, through a backend."""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from counterlens.errors import ProgramError
from counterlens.execution.base import ExecutionBackend
from counterlens.execution.values import (
    Distribution,
    EvidenceSource,
    Hypotheses,
    ObjectSet,
    Value,
    compute_logit,
    create_boolean,
    normalize_weights,
)
from counterlens.programs.inflection import NUMBER_WORDS
from counterlens.programs.ontology import canonicalize_word
from counterlens.programs.predicates import SHORT_ANSWERS, are_similar_colors
from counterlens.programs.schema import Step

COMMON_ATTRIBUTES = ("color", "material", "shape", "size")
COMPARISONS = {
    "more": operator.gt,
    "fewer": operator.lt,
    "equal": operator.eq,
    "at least": operator.ge,
    "at most": operator.le,
}


@dataclass(frozen=True)
class OperatorCall:
    """One step of a program, ready to run.

    Attributes:
        backend: What the program runs on.
        inputs: The values of the steps that it reads.
        step: The step.
        hypotheses: For the last step, the answers that the image stream proposes. Otherwise empty.
    """

    backend: ExecutionBackend
    inputs: tuple[Any, ...]
    step: Step
    hypotheses: Hypotheses

    @property
    def args(self) -> tuple[str, ...]:
        """The step's arguments."""
        return self.step.args


def run_find(call: OperatorCall) -> ObjectSet:
    """`Find(name)`."""
    return call.backend.find(call.args[0])


def run_filter(call: OperatorCall) -> ObjectSet:
    """`Filter(value)`."""
    return call.backend.filter(call.inputs[0], call.args[0])


def run_relate(call: OperatorCall) -> ObjectSet:
    """`Relate(name, relation, role)`."""
    name, relation, role = call.args
    return call.backend.relate(call.inputs[0], name, relation, role)


def run_query(call: OperatorCall) -> Distribution[str]:
    """`Query(attribute)`."""
    return call.backend.query(call.inputs[0], call.args[0], call.hypotheses)


def run_verify(call: OperatorCall) -> Distribution[bool]:
    """`Verify(value)` or `Verify(name, relation, role)`."""
    if len(call.args) == 1:
        return call.backend.verify(call.inputs[0], call.args[0], call.hypotheses)
    name, relation, role = call.args
    return call.backend.verify_relation(call.inputs[0], name, relation, role, call.hypotheses)


def run_exist(call: OperatorCall) -> Distribution[bool]:
    """`Exist()`."""
    return call.backend.exists(call.inputs[0])


def run_count(call: OperatorCall) -> Distribution[int]:
    """`Count()`."""
    return call.backend.count(call.inputs[0])


def run_choose(call: OperatorCall) -> Distribution[str]:
    """`Choose` among values, between two relations, or between two objects by a comparative."""
    backend = call.backend
    if len(call.inputs) == 2:
        first, second = (backend.resolve(objects) for objects in call.inputs)
        first_wins = backend.compare(first, call.args[0], second)
        weights = [(_get_name(first), first_wins.get_probability(True))]
        weights.append((_get_name(second), first_wins.get_probability(False)))
        selected_operand = first if first_wins.mode else second
        return Distribution(
            normalize_weights(weights), first_wins.source, first_wins.reliability, selected_operand.best_object
        )

    objects = call.inputs[0]
    if "role" in call.step.signature.args:
        name, *options, role = call.args
        backend.resolve(backend.find(name))
        checks = [backend.verify_relation(objects, name, option, role, {}) for option in options]
    else:
        options = list(call.args)
        checks = [backend.verify(objects, option, {}) for option in options]
    if not any(check.get_probability(True) for check in checks):
        raise ProgramError("neither option holds")
    backend.require(sum(check.mode for check in checks) == 1, "both options hold")
    answers = [SHORT_ANSWERS.get(option, option) for option in options]
    odds = [math.exp(compute_logit(check.get_probability(True))) for check in checks]
    probabilities = normalize_weights(zip(answers, odds, strict=True))
    best_check = max(checks, key=lambda check: check.get_probability(True))
    return Distribution(probabilities, best_check.source, best_check.reliability, best_check.subject)


def run_same(call: OperatorCall) -> Distribution[bool]:
    """`Same(attribute)`, of two referents or of the members of one set."""
    backend = call.backend
    groups = list(call.inputs)
    if len(groups) == 1:
        members = [member for member in backend.resolve(groups[0]).objects if member.probability > 0.5]
        backend.require(len(members) > 1, "nothing to compare")
        groups = [replace(groups[0], objects=(member,)) for member in members] or groups
    distributions = [backend.query(group, call.args[0], {}) for group in groups]
    modes = {canonicalize_word(distribution.mode) for distribution in distributions}
    backend.require(not any(itertools.starmap(are_similar_colors, itertools.combinations(modes, 2))), "too alike")
    reliability = min(distribution.reliability for distribution in distributions)
    return create_boolean(compute_agreement(distributions), EvidenceSource.MODEL, reliability)


def compute_agreement(distributions: list[Distribution[str]]) -> float:
    """Return the probability that independent draws from all of `distributions` are synonyms."""
    tables = [
        normalize_weights((canonicalize_word(value), weight) for value, weight in distribution.probabilities.items())
        for distribution in distributions
    ]
    return sum(math.prod(table.get(value, 0.0) for table in tables) for value in tables[0])


def run_different(call: OperatorCall) -> Distribution[bool]:
    """`Different(attribute)`."""
    same = run_same(call)
    return create_boolean(same.get_probability(False), same.source, same.reliability)


def run_common(call: OperatorCall) -> Distribution[str]:
    """`Common()`: the attributes in which two objects agree."""
    first, second = (call.backend.resolve(objects) for objects in call.inputs)
    probabilities = {
        attribute: call.backend.compare(first, f"same {attribute}", second).get_probability(True)
        for attribute in COMMON_ATTRIBUTES
    }
    if not any(probabilities.values()):
        raise ProgramError("they have nothing in common")
    certain_attributes = [attribute for attribute, probability in probabilities.items() if probability == 1]
    if certain_attributes:
        return Distribution({" and ".join(certain_attributes): 1.0})
    return Distribution(normalize_weights(probabilities.items()))


def run_and(call: OperatorCall) -> Distribution[bool]:
    """`And()`. Errors about one image are correlated, so it is as probable as its less probable input."""
    return _copy_boolean(min(call.inputs, key=lambda value: value.get_probability(True)))


def run_or(call: OperatorCall) -> Distribution[bool]:
    """`Or()`: as probable as its more probable input."""
    return _copy_boolean(max(call.inputs, key=lambda value: value.get_probability(True)))


def run_number(call: OperatorCall) -> Distribution[float]:
    """`Number(literal)`."""
    number = parse_number(call.args[0])
    if number is None:
        raise ProgramError(f"{call.args[0]!r} is not a number")
    return Distribution({number: 1.0}, EvidenceSource.COUNT)


def parse_number(text: str) -> int | float | None:
    """Return the number that `text` is, in digits or as a word up to ten, or None."""
    text = text.strip().lower()
    if text in NUMBER_WORDS:
        return NUMBER_WORDS.index(text)
    if not text.removeprefix("-").replace(".", "", 1).isdecimal() or len(text) > 15:
        return None
    return float(text) if "." in text else int(text)


def run_compare(call: OperatorCall) -> Distribution[bool]:
    """`Compare(more | fewer | equal)`."""
    return combine_numbers(call, COMPARISONS[call.args[0]])


def run_add(call: OperatorCall) -> Distribution[float]:
    """`Add()`."""
    return combine_numbers(call, operator.add)


def run_subtract(call: OperatorCall) -> Distribution[float]:
    """`Subtract()`."""
    call.backend.require(call.inputs[0].mode >= call.inputs[1].mode, "the difference is negative")
    return combine_numbers(call, operator.sub)


def combine_numbers(call: OperatorCall, function: Callable[[Any, Any], Any]) -> Distribution:
    """Return the distribution of `function` over the two independent inputs of `call`."""
    first, second = call.inputs
    probabilities: dict[Any, float] = {}
    for (left, left_weight), (right, right_weight) in itertools.product(
        first.probabilities.items(), second.probabilities.items()
    ):
        outcome = function(left, right)
        if isinstance(outcome, float):
            outcome = round(outcome, 10)  # 0.1 + 0.2 is 0.3
        probabilities[outcome] = probabilities.get(outcome, 0.0) + left_weight * right_weight
    source = EvidenceSource.TEXT if EvidenceSource.TEXT in (first.source, second.source) else first.source
    return Distribution(probabilities, source, min(first.reliability, second.reliability))


def run_lookup(call: OperatorCall) -> Distribution[str]:
    """`Lookup(relation)`."""
    return call.backend.look_up(call.inputs[0], call.args[0], call.hypotheses)


def run_describe(call: OperatorCall) -> Distribution[str]:
    """`Describe()`."""
    return call.backend.describe(call.inputs[0])


def _copy_boolean(value: Distribution[bool]) -> Distribution[bool]:
    return create_boolean(value.get_probability(True), value.source, value.reliability)


def _get_name(objects: ObjectSet) -> str:
    """A scene graph's entity goes by its own name, and a detection by the words that the question used for it."""
    best_object = objects.best_object
    return best_object.name if best_object and best_object.id else objects.phrase


OPERATORS: dict[str, Callable[[OperatorCall], Value]] = {
    "Find": run_find,
    "Filter": run_filter,
    "Relate": run_relate,
    "Query": run_query,
    "Verify": run_verify,
    "Exist": run_exist,
    "Count": run_count,
    "Choose": run_choose,
    "Same": run_same,
    "Different": run_different,
    "Common": run_common,
    "And": run_and,
    "Or": run_or,
    "Number": run_number,
    "Compare": run_compare,
    "Add": run_add,
    "Subtract": run_subtract,
    "Lookup": run_lookup,
    "Describe": run_describe,
}
