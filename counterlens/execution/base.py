"""The protocol of what a program runs on."""

from typing import Protocol

from counterlens.errors import ProgramError
from counterlens.execution.values import Distribution, Hypotheses, ObjectSet


class MissingObjectError(ProgramError):
    """A step refers to "the" `noun`, and with `probability` there is none."""

    def __init__(self, noun: str, probability: float = 1.0) -> None:
        super().__init__("nothing found")
        self.noun = noun
        self.probability = probability


class ExecutionBackend(Protocol):
    """Measures objects, in a scene graph or in images. The interpreter's operators compose these operations.

    `hypotheses` are the answers that the image stream gave to the same question, or empty. A backend may test them,
    and need not ask the model that question again.
    """

    def find(self, name: str) -> ObjectSet:
        """Return the objects of class `name`."""

    def filter(self, objects: ObjectSet, value: str) -> ObjectSet:
        """Return those of `objects` that have `value`, which may start with "not "."""

    def relate(self, anchors: ObjectSet, name: str, relation: str, role: str) -> ObjectSet:
        """Return the objects of class `name` that are the `role` of `relation` with the referent of `anchors`."""

    def resolve(self, objects: ObjectSet) -> ObjectSet:
        """Return `objects` as the referent of "the ...", or raise `MissingObjectError`."""

    def exists(self, objects: ObjectSet) -> Distribution[bool]:
        """Return whether `objects` has a member."""

    def count(self, objects: ObjectSet) -> Distribution[int]:
        """Return the number of members of `objects`."""

    def query(self, objects: ObjectSet, attribute: str, hypotheses: Hypotheses) -> Distribution[str]:
        """Return the value of `attribute` for the referent of `objects`."""

    def verify(self, objects: ObjectSet, value: str, hypotheses: Hypotheses) -> Distribution[bool]:
        """Return whether the referent of `objects` has `value`."""

    def verify_relation(
        self, objects: ObjectSet, name: str, relation: str, role: str, hypotheses: Hypotheses
    ) -> Distribution[bool]:
        """Return whether an object of class `name` is the `role` of `relation` with the referent of `objects`."""

    def compare(self, first: ObjectSet, relation: str, second: ObjectSet) -> Distribution[bool]:
        """Return whether `first` is `relation` to `second`, for a comparative ("larger") or "same ATTRIBUTE"."""

    def look_up(self, objects: ObjectSet, relation: str, hypotheses: Hypotheses) -> Distribution[str]:
        """Return the object of a general fact `relation` about the class of `objects`."""

    def describe(self, objects: ObjectSet) -> Distribution[str]:
        """Return a description of `objects`."""

    def require(self, is_certain: bool, reason: str) -> None:
        """Raise `ProgramError(reason)` if the backend refuses to guess and not `is_certain`."""
