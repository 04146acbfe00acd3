"""A typed view of one turn's state, which the nodes and the edges share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from counterlens.agents.answer_generator import AnswerGenerator
from counterlens.agents.candidates import CandidateSet, QuestionType, get_question_type
from counterlens.agents.decision import Decision, align_streams, decide
from counterlens.agents.planner.question_parser import parse_question
from counterlens.agents.prediction import Prediction, Predictor
from counterlens.agents.question_context import QuestionContext
from counterlens.graph.context import GraphContext
from counterlens.graph.conversation import load_conversation
from counterlens.graph.events import raise_if_cancelled
from counterlens.graph.state import State
from counterlens.programs.schema import OPEN_ENDED, Program, program_from_json


@dataclass(frozen=True)
class CurrentQuestion:
    """The question in `state`, under the settings and components of `context`."""

    state: State
    context: GraphContext

    @cached_property
    def program(self) -> Program:
        """The planned program, or () if the method does not plan."""
        return program_from_json(self.state["program"]) if self.state["program"] else ()

    @property
    def covering_program(self) -> Program:
        """The program if it covers the question, and otherwise ()."""
        plan = self.state["question_plan"]
        return self.program if plan and not plan["skip_reason"] and self.program != OPEN_ENDED else ()

    @cached_property
    def candidates(self) -> CandidateSet:
        """The answers that the question allows."""
        plan = self.state["question_plan"]
        if plan:
            choices, labels = tuple(plan["choices"]), tuple(plan["choice_labels"])
        elif self.state["choices"]:
            choices, labels = tuple(self.state["choices"]), ()
        else:
            parsed = parse_question(self.state["question"][:4000])
            choices, labels = parsed.choices, parsed.choice_labels
        if choices:
            return CandidateSet(QuestionType.CHOICE, choices, labels, is_closed=bool(labels or self.state["choices"]))
        return CandidateSet(QuestionType.TEXT if plan and plan["subquestions"] else get_question_type(self.program))

    @property
    def has_constrained_text(self) -> bool:
        """Whether the caller shapes the answer's text itself: by sampling, a JSON schema or its first words."""
        options = self.state["options"]
        temperature = options.get("temperature", self.context.settings.temperature)
        return bool(temperature or options.get("json_schema") is not None or options.get("answer_prefix"))

    @property
    def is_decidable(self) -> bool:
        """Whether the answer is chosen among candidates, and not generated as free text."""
        has_candidates = self.candidates.question_type != QuestionType.TEXT and not self.has_constrained_text
        return self.context.method.uses_glance and has_candidates and not self.context.answers_remotely

    @property
    def is_executable(self) -> bool:
        """Whether the program is run on the images."""
        is_planned = bool(self.covering_program) and not self.has_constrained_text
        return self.context.method.uses_glance and (is_planned or bool(self.reading))

    @property
    def reading(self) -> dict[str, Any]:
        """The state of the reading route. It is empty unless the question is about printed text."""
        return self.state.get("reading") or {}

    @property
    def standalone_text(self) -> str:
        """The question with its pronouns resolved, and without options that are listed apart from it."""
        plan = self.state["question_plan"]
        return plan["question"] if plan else self.state["question"]

    @property
    def needs_writer(self) -> bool:
        """Whether a model writes the rationale, in place of the trace or of none."""
        settings, glance = self.context.settings, self.state["glance"]
        if not self.context.method.uses_glance or settings.rationale_model:
            return True
        if self.is_executable:
            return settings.rationale_kind in ("prose", "sub-questions")
        is_doubtful = glance is not None and glance["confidence"] < self.context.profile.own_rationale_threshold
        return bool(settings.rationale_kind or settings.review or is_doubtful)

    @property
    def prediction(self) -> Prediction | None:
        """The glance's prediction, if it made one."""
        return Prediction.from_json(self.state["glance"]) if self.state["glance"] else None

    @property
    def stem(self) -> str:
        """The question that a prompt asks. Options that are listed apart from it are left out."""
        plan = self.state["question_plan"]
        return plan["question"] if plan and self.candidates.is_closed else self.state["question"]

    @cached_property
    def answer_generator(self) -> AnswerGenerator:
        """The answer generator under the question's options."""
        return self.context.create_answer_generator(self.state["options"])

    @property
    def predictor(self) -> Predictor:
        """Asks the local model for short answers."""
        return Predictor(self.answer_generator.local_model, self.context.prompts, raise_if_cancelled)

    @cached_property
    def inputs(self) -> QuestionContext:
        """The question's images, history, examples, evidence and rationale, loaded for a prompt."""
        state = self.state
        edge = state["options"].get("image_edge")
        history, images, parts = load_conversation(state, lambda references: self.context.load_images(references, edge))
        question = QuestionContext(images, state["question"], self.program, history=history, parts=parts)
        if "views" in self.reading:
            question = question.select_images(dict(self.reading["views"]))
        return replace(
            question,
            examples=[side for example in state["examples"] for side in self.context.load_examples(example["id"])],
            rationale=state["rationale"] or "",
            evidence=state["execution"]["sentences"] if state["execution"] else "",
        )

    @property
    def remote_inputs(self) -> QuestionContext:
        """`inputs` for a remote model: only an explicit `image_edge` applies, not one selected for the local model."""
        edge = self.state["options"].get("image_edge") or self.context.settings.image_edge
        return self.inputs.map_images(lambda image: replace(image, edge=edge))

    def decide_directly(self, prediction: Prediction) -> Decision:
        """Return the calibrated decision from the image stream's `prediction` alone."""
        calibrator = self.context.profile.get_direct_calibrator(prediction.question_type)
        return decide(align_streams(prediction, {}), calibrator, reliability=0)
