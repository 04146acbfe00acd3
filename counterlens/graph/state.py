"""The graph's state. It holds plain JSON values and image paths, so any checkpointer can save it."""

from typing import Any, Literal, NotRequired, TypedDict

Update = dict[str, Any]  # the state keys that a node changes

STEPS = "steps"  # the writer of step evidence
SUPPLIED = "supplied"  # the writer of a rationale that a person gave or edited


class Turn(TypedDict):
    """One message of a conversation."""

    role: Literal["system", "user", "assistant"]
    text: str
    images: NotRequired[list[Any]]
    parts: NotRequired[list[str | int]]  # texts and indexes into `images`, in order; by default the images come first
    digests: NotRequired[list[str]]  # of `images`, to detect a replaced file


class Question(TypedDict):
    """The graph's input."""

    question: str
    images: NotRequired[list[Any]]  # paths, bytes or PIL images; by default the conversation's latest
    choices: NotRequired[list[str] | None]  # the allowed answers
    parts: NotRequired[list[str | int] | None]  # as in `Turn`
    rationale: NotRequired[str | None]  # if given, none is written
    history: NotRequired[list[Turn] | None]  # what was said before; by default the thread's
    options: NotRequired[dict[str, Any]]  # for this question only: any of settings.PER_CALL, and "json_schema"


class Result(TypedDict):
    """The graph's output. docs/reference.md describes each key."""

    value: Any  # the decision: a bool, a number, a phrase or a text; None if its subject is absent, or on abstaining
    answer: str
    confidence: float | None
    route: str  # what decided: a "glance", step "evidence", the method's "answer", or "text" with no image
    abstained: bool
    program: list[dict[str, Any]]
    examples: list[dict[str, Any]]
    evidence: list[dict[str, Any]]  # each step's "step", "text", "probability", "image" and "box"
    overruled: bool  # the answer is not the one that the rationale gives
    tool_errors: dict[str, str]  # why each tool that failed did
    rationale: str | None
    writer: str  # who writes the rationale: "own", "steps", "supplied" or a remote model's name
    rationale_tokens: int | None
    rationale_weight: float | None
    check: dict[str, Any] | None
    prompt_tokens: int | None  # in the answer's longest stream
    answer_tokens: int | None
    cut_off: bool  # the answer reached its token limit
    notes: list[str]  # anything amiss, such as a text that its token limit cut off
    seconds: dict[str, float]


class State(Result):
    """What the nodes read and write."""

    question: str
    images: list[str]
    choices: list[str]
    parts: list[str | int]
    history: list[Turn] | None
    has_explicit_history: bool  # the input supplied the earlier turns, so none may be dropped
    options: dict[str, Any]
    conversation: list[Turn]  # it ends with this question
    rationale_cut_off: bool
    remote_failure: str | None  # why the local writer stood in
    attempts: int
    question_plan: dict[str, Any] | None  # the fields of a `QuestionPlan`, but for its program
    glance: dict[str, Any] | None  # a `Prediction`, with its "answer" and "confidence"
    reading: dict[str, Any] | None  # for a question about text: its "mode", the "views" of its pages, and any "answer"
    execution: dict[str, Any] | None  # the trace, and the last step's "candidates", a "missing" object or an "error"


def create_empty_result() -> Update:
    """Return the update that clears what an earlier turn of the thread left in the state."""
    return {
        "value": None,
        "answer": None,
        "confidence": None,
        "abstained": False,
        "overruled": False,
        "cut_off": False,
        "program": [],
        "question_plan": None,
        "glance": None,
        "reading": None,
        "examples": [],
        "evidence": [],
        "execution": None,
        "rationale_weight": None,
        "rationale_cut_off": False,
        "check": None,
        "attempts": 0,
        "remote_failure": None,
        "tool_errors": {},
        "notes": [],
        "prompt_tokens": 0,
        "rationale_tokens": 0,
        "answer_tokens": 0,
    }


def create_supplied_update(rationale: str) -> dict[str, Any]:
    """Return the update that puts a person's `rationale` in place of a model's or of the trace."""
    return {
        "rationale": rationale,
        "writer": SUPPLIED,
        "rationale_tokens": 0,
        "rationale_cut_off": False,
        "remote_failure": None,
        "check": None,
        "evidence": [],
        "execution": None,
    }
