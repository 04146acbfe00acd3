"""The graph's nodes. Each reads the state, calls an agent, and returns what changed."""

from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

from langgraph.types import interrupt

from counterlens.agents.answer_formatter import format_answer
from counterlens.agents.planner.question_plan import plan_question
from counterlens.agents.rationale_validator import ValidationResult, validate_rationale
from counterlens.decoders.backends.langchain import RemoteError
from counterlens.errors import InputError
from counterlens.execution.text.modes import ReadingMode
from counterlens.graph.answering import produce_answer
from counterlens.graph.context import GraphContext
from counterlens.graph.conversation import start_turn
from counterlens.graph.events import create_token_callback
from counterlens.graph.evidence import execute_question
from counterlens.graph.profile import OWN
from counterlens.graph.question import CurrentQuestion
from counterlens.graph.reading import execute_reading, select_reading
from counterlens.graph.state import STEPS, SUPPLIED, State, Update, create_empty_result, create_supplied_update
from counterlens.programs.schema import program_to_json


@dataclass(frozen=True)
class Nodes:
    """The nodes over the components of `context`. Their names are public: they key `seconds` and stream events."""

    context: GraphContext

    def prepare(self, state: State) -> Update:
        """Refuse a bad image, writer or store before any model loads, and clear the thread's last result."""
        context, settings = self.context, self.context.settings
        update = create_empty_result() | start_turn(state)
        rationale = state["rationale"]
        if rationale and not context.method.uses_rationale:
            raise InputError(f"the method {settings.method} uses no rationale; omit it, or use auto, red or cot")
        if context.method.uses_rationale and settings.rationale_model and not rationale:
            context.get_rationale_generator()
        if context.method.uses_planner and settings.store:
            context.get_selector()
        context.check_model()
        is_text_only = not (update["images"] or rationale or settings.review)
        return update | {
            "rationale": rationale,
            "writer": SUPPLIED if rationale else context.writer_name,
            "route": "text" if is_text_only else "answer",
        }

    def plan(self, state: State) -> Update:
        """Predict the question's program, given the earlier turns."""
        turns = state["conversation"][:-1]
        history = [(turn["text"], reply["text"]) for turn, reply in pairwise(turns) if turn["role"] == "user"]
        plan = plan_question(self.context.get_planner(), state["question"], history, state["choices"])
        question_plan = {
            "question": plan.question,
            "choices": list(plan.choices),
            "choice_labels": list(plan.choice_labels),
            "subquestions": list(plan.subquestions),
            "skip_reason": plan.skip_reason,
            "image_filter": plan.image_filter,
        }
        return {"program": program_to_json(plan.program), "question_plan": question_plan}

    def glance(self, state: State) -> Update:
        """Get the image stream's short answer and its alternatives, unless the question is about printed text."""
        question = CurrentQuestion(state, self.context)
        update = select_reading(question)
        if "reading" in update or not question.is_decidable:
            return update
        prediction = question.predictor.predict(question.inputs.build_prompt, question.stem, question.candidates)
        confidence = question.decide_directly(prediction).confidence
        answer = format_answer(prediction.value, question.candidates, (), brief=True)
        return update | {"glance": prediction.to_json() | {"answer": answer, "confidence": confidence}}

    def retrieve(self, state: State) -> Update:
        """Select the example pairs whose programs align best with the question's."""
        question = CurrentQuestion(state, self.context)
        provider = self.context.get_example_provider()
        test_images = {image.digest for image in question.inputs.images}
        examples = []
        for pair, score in provider.select_pairs(question.program, state["question"], test_images):
            example: dict[str, Any] = {"id": pair.id, "score": score, "edits": list(pair.edits)}
            for name, side in pair.sides.items():
                image_path = str(provider.store.get_image_path(side.image))
                example[name] = {"question": side.question, "answer": side.answer, "image": image_path}
            examples.append(example)
        return {"examples": examples}

    def execute(self, state: State) -> Update:
        """Run the program on the images."""
        question = CurrentQuestion(state, self.context)
        if question.reading:
            return execute_reading(question, ReadingMode(question.reading["mode"]))
        return execute_question(question)

    def rationalise(self, state: State) -> Update:
        """State the trace as the rationale, or have a model write one."""
        question = CurrentQuestion(state, self.context)
        on_token = create_token_callback("rationalise")
        if state["execution"] and state["evidence"] and not question.needs_writer:
            rationale = state["execution"][
                "scene_graph" if self.context.rationale_kind == "scene-graph" else "sentences"
            ]
            on_token(rationale)
            return {"rationale": rationale, "writer": STEPS}

        context = self.context
        has_fallen_back = state["remote_failure"] is not None
        generator = context.get_local_rationale_generator() if has_fallen_back else context.get_rationale_generator()
        is_remote = bool(context.settings.rationale_model) and not has_fallen_back
        inputs = question.remote_inputs if is_remote else question.inputs
        try:
            output = generator.generate(inputs, state["attempts"] > 0, on_token)
        except RemoteError as error:
            if not context.settings.remote_fallback or has_fallen_back:
                raise
            tool_errors = state["tool_errors"] | {"rationale_model": str(error)}
            fallback: Any = {"writer": OWN, "remote_failure": str(error), "tool_errors": tool_errors}
            return fallback | self.rationalise(state | fallback)
        return {
            "rationale": output.text,
            "rationale_tokens": output.token_count,
            "rationale_cut_off": output.cut_off,
            "attempts": state["attempts"] + 1,
        }

    def check(self, state: State) -> Update:
        """Validate the rationale against the program and the examples."""
        if state["writer"] == STEPS:  # it is the program's own trace
            return {"check": asdict(ValidationResult())}
        rationale = state["rationale"] or ""
        kind = self.context.rationale_kind
        inputs = CurrentQuestion(state, self.context).inputs
        if state["writer"] == SUPPLIED:
            kind = "scene-graph" if rationale.startswith("{") else "prose"
        if state["writer"] != OWN or state["attempts"] > 1:  # only a small model's first attempt may copy them
            inputs = replace(inputs, examples=())
        return {"check": asdict(validate_rationale(rationale, kind, inputs))}

    def review(self, state: State) -> Update:
        """Interrupt the run. Resume with new text to replace the rationale, or with True to keep it."""
        request = {"question": state["question"], "rationale": state["rationale"]}
        response = interrupt(request)
        # Asked again, not raised: LangGraph would replay the invalid value at every later resume.
        while not (response is True or (isinstance(response, str) and response.strip())):
            response = interrupt(request | {"error": "resume with the new rationale, or with True to keep it"})
        return {} if response in (True, state["rationale"]) else create_supplied_update(response)

    def answer(self, state: State) -> Update:
        """Make the one decision of the run: the value, its text and its confidence."""
        return produce_answer(CurrentQuestion(state, self.context))
