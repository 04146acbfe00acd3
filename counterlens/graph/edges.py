"""The graph's routing: each function reads the state after a node, and returns the name of the next node."""

from dataclasses import dataclass
from typing import Literal

from counterlens.execution.interpreter import has_presupposition
from counterlens.graph.context import GraphContext
from counterlens.graph.question import CurrentQuestion
from counterlens.graph.state import STEPS, SUPPLIED, State

MAX_RATIONALE_ATTEMPTS = 2


@dataclass(frozen=True)
class Edges:
    """The conditional edges for the method and settings of `context`."""

    context: GraphContext

    def route_after_prepare(self, state: State) -> Literal["plan", "rationalise", "review", "answer"]:
        """A question with no image is answered directly."""
        if state["route"] == "text":
            return "answer"
        return "plan" if self.context.method.uses_planner else self._route_to_rationale(state)

    def route_after_plan(self, state: State) -> Literal["glance", "retrieve", "review", "answer"]:
        """`auto` glances first, unless a person has given the rationale."""
        if not self.context.method.uses_glance:
            return "retrieve"
        return self._route_to_answer() if state["writer"] == SUPPLIED else "glance"

    def route_after_glance(self, state: State) -> Literal["retrieve", "execute", "answer"]:
        """A confident glance ends the run, unless the question presupposes an object that may be absent."""
        question = CurrentQuestion(state, self.context)
        is_confident = state["glance"] and state["glance"]["confidence"] >= self.context.profile.early_exit_threshold
        may_exit = (
            state["options"].get("early_exit", self.context.settings.early_exit) and not self.context.settings.review
        )
        if is_confident and may_exit and not has_presupposition(question.covering_program):
            return "answer"
        if question.needs_writer:  # only a writer reads example pairs
            return "retrieve"
        return "execute" if question.is_executable else "answer"

    def route_after_retrieve(self, state: State) -> Literal["execute", "rationalise", "review", "answer"]:
        """A writer gets the step evidence too."""
        return "execute" if CurrentQuestion(state, self.context).is_executable else self._route_to_rationale(state)

    def route_after_execute(self, state: State) -> Literal["rationalise", "answer"]:
        """Without evidence or a writer there is no rationale."""
        has_rationale = state["evidence"] or CurrentQuestion(state, self.context).needs_writer
        return "rationalise" if has_rationale or self.context.settings.review else "answer"

    def route_after_check(self, state: State) -> Literal["rationalise", "review", "answer"]:
        """A model's rationale that fails its check is written once more. A person's is never rewritten."""
        if state["writer"] == SUPPLIED:
            return "answer"
        has_problem = state["writer"] != STEPS and state["check"] and state["check"]["problem"]
        if self.context.method.uses_planner and has_problem and state["attempts"] < MAX_RATIONALE_ATTEMPTS:
            return "rationalise"
        return self._route_to_answer()

    def route_after_review(self, state: State) -> Literal["check", "answer"]:
        """An edited rationale is checked again."""
        return "check" if state["check"] is None else "answer"

    def _route_to_rationale(self, state: State) -> Literal["rationalise", "review", "answer"]:
        if self.context.method.uses_rationale and state["writer"] != SUPPLIED:
            return "rationalise"
        return self._route_to_answer()

    def _route_to_answer(self) -> Literal["review", "answer"]:
        return "review" if self.context.settings.review else "answer"
