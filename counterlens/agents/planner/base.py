"""The `Planner` protocol, which maps a question to a reasoning program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from counterlens.programs.schema import Program


@dataclass(frozen=True)
class Plan:
    """A predicted `program`, and the planner's `confidence` in it, from 0 to 1."""

    program: Program
    confidence: float


class Planner(Protocol):
    """Predicts reasoning programs from the text of questions."""

    def plan(self, question: str) -> Plan:
        """Return the plan for `question`."""

    def plan_all(self, questions: Sequence[str]) -> list[Plan]:
        """Return one plan for each of `questions`, in order."""
