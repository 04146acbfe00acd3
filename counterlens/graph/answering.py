"""The answer node: one decision, from which the value, its text and its confidence all follow."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from counterlens.agents.answer_formatter import format_answer
from counterlens.agents.candidates import CandidateSet, QuestionType, get_question_type, parse_answer
from counterlens.agents.decision import OPEN_TYPES, CandidateScores, Decision, align_streams, decide
from counterlens.agents.planner.question_plan import plan_question
from counterlens.agents.prediction import Prediction
from counterlens.decoders.messages import Message, Prompt
from counterlens.decoders.types import CompletionOutput, OutputToken
from counterlens.execution.values import EvidenceSource
from counterlens.graph.events import create_token_callback, emit_token_logprobs, raise_if_cancelled
from counterlens.graph.methods import METHODS, Method
from counterlens.graph.question import CurrentQuestion
from counterlens.graph.state import STEPS, SUPPLIED, Update
from counterlens.programs.verbalizer import format_value, state_absence

MAX_SUBQUESTIONS = 6
MAX_SHORT_ANSWER_TOKENS = 5
CONTRADICTION_LOGPROB = math.log(0.15)  # a short answer that is less probable in the rationale stream contradicts it


@dataclass(frozen=True)
class Answer:
    """An answer before the abstention threshold is applied.

    Attributes:
        value: What was decided.
        output: Its text and token counts.
        confidence: The probability that `value` is right.
        route: What decided it.
        rationale_weight: λ, where it has an effect.
        overruling: If the answer is not the rationale's, a sentence that says so.
        is_streamed: Whether the text has already been emitted.
    """

    value: Any
    output: CompletionOutput
    confidence: float | None
    route: str
    rationale_weight: float | None = None
    overruling: str = ""
    is_streamed: bool = False


def produce_answer(question: CurrentQuestion) -> Update:
    """Return the result's keys for `question`."""
    state, context = question.state, question.context
    answer = _answer_from_text(question) or _answer_absence(question) or _decide_answer(question)
    answer = answer or _answer_subquestions(question) or _generate_answer(question)
    abstained = answer.confidence is not None and answer.confidence < context.settings.abstain_below
    if not (answer.is_streamed or abstained):
        create_token_callback("answer")(answer.output.text)
    update = {
        "value": None if abstained else answer.value,
        "answer": context.prompts.fill("abstain") if abstained else answer.output.text,
        "abstained": abstained,
        "confidence": answer.confidence,
        "route": answer.route,
        "rationale_weight": answer.rationale_weight,
        "overruled": bool(answer.overruling),
        "prompt_tokens": answer.output.prompt_tokens,
        "answer_tokens": answer.output.token_count,
        "cut_off": answer.output.cut_off,
        "notes": _collect_notes(question, answer),
    }
    if state["writer"] == STEPS and state["execution"] and context.rationale_kind != "scene-graph":
        update["rationale"] = "\n".join(filter(None, [state["execution"]["sentences"], answer.overruling]))
    return update


def _answer_from_text(question: CurrentQuestion) -> Answer | None:
    """Give what was read or computed as it is. Decoding it again with the image stream would misspell it."""
    state, context = question.state, question.context
    reading = question.reading.get("answer") if state["writer"] == STEPS else None
    explicit_weight = context.get_explicit_rationale_weight(state["options"])
    if not reading or explicit_weight == 0:
        return None
    output = _create_output(
        question, context.prompts.fill("not-shown") if reading["value"] is None else reading["text"]
    )
    return Answer(reading["value"], output, reading["confidence"], "evidence", explicit_weight or 1.0)


def _answer_absence(question: CurrentQuestion) -> Answer | None:
    """Say that the object that the question is about is not there, if the trace found that."""
    state = question.state
    missing = state["execution"].get("missing") if state["execution"] and state["writer"] == STEPS else None
    explicit_weight = question.context.get_explicit_rationale_weight(state["options"])
    if not missing or explicit_weight == 0:
        return None
    output = _create_output(question, state_absence(missing["noun"]))
    return Answer(None, output, missing["probability"], "evidence", explicit_weight or 1.0)


def _decide_answer(question: CurrentQuestion) -> Answer | None:
    """Choose among candidates by RED, if the question takes a short answer."""
    if not question.is_decidable or question.state["route"] == "text":
        return None
    state = question.state
    prediction = question.prediction
    prediction = prediction or question.predictor.predict(
        question.inputs.build_prompt, question.stem, question.candidates
    )
    if not prediction.is_complete:
        return None
    route = "answer"
    if state["rationale"] and state["writer"] != STEPS:
        decision = _decide_with_rationale(question, prediction)
    elif state["execution"] and "candidates" in state["execution"] and _answers_as_planned(question, prediction):
        decision, route = _decide_with_evidence(question, prediction, state["execution"]), "evidence"
    else:
        decision, route = question.decide_directly(prediction), "glance"
    if decision is None:
        return None

    if question.context.get_explicit_rationale_weight(state["options"]) == 0:
        decision = replace(decision, value=prediction.value)  # in the image stream's own spelling

    program = question.covering_program
    if route == "evidence" and state["execution"] and decision.rationale_value is None:
        program = program[: state["execution"].get("deciding_step", len(program)) + 1]
    text = format_answer(decision.value, question.candidates, program, question.answer_generator.brief)
    short_text = format_answer(decision.value, question.candidates, (), brief=True)
    output = _create_output(question, text, short_text, prediction.prompt_tokens)
    if route == "glance":
        return Answer(decision.value, output, decision.confidence, route)
    token = OutputToken(-1, output.text, math.log(max(decision.confidence, 1e-9)), decision.stream_logprobs)
    emit_token_logprobs(replace(output, tokens=(token,)), ("image", "rationale"))
    return Answer(
        decision.value, output, decision.confidence, route, decision.rationale_weight, _state_overruling(decision)
    )


def _answers_as_planned(question: CurrentQuestion, prediction: Prediction) -> bool:
    """Evidence for one kind of answer says nothing where the model rejects that kind, as with a third color."""
    return prediction.question_type == question.candidates.question_type


def _decide_with_evidence(question: CurrentQuestion, prediction: Prediction, execution: dict[str, Any]) -> Decision:
    """The trace ends in a distribution over answers, which is the rationale stream itself."""
    profile = question.context.profile
    scores = align_streams(prediction, dict(execution["candidates"]))
    calibrator = profile.get_evidence_calibrator(prediction.question_type, EvidenceSource(execution["source"]))
    explicit_weight = question.context.get_explicit_rationale_weight(question.state["options"])
    if explicit_weight is None:
        return decide(scores, calibrator, execution["reliability"])
    return _decide_at_weight(question, scores, explicit_weight)


def _decide_with_rationale(question: CurrentQuestion, prediction: Prediction) -> Decision | None:
    """The rationale stream is the model reading the rationale without the image."""
    context, inputs = question.context, question.inputs

    def build_rationale_prompt(text: str) -> Prompt:
        return inputs.build_text_prompt(
            context.prompts.fill("with-rationale", rationale=inputs.rationale, question=text)
        )

    candidates = question.candidates
    if prediction.question_type != candidates.question_type:
        candidates = CandidateSet(prediction.question_type)
    rationale_prediction = question.predictor.predict(build_rationale_prompt, question.stem, candidates)
    is_wrong_type = candidates.question_type == QuestionType.NUMBER and isinstance(rationale_prediction.value, str)
    if is_wrong_type or not rationale_prediction.is_complete:
        return None  # the answer is then decoded token by token
    if rationale_prediction.question_type != prediction.question_type:  # the rationale rejects the options
        prediction = replace(prediction, question_type=QuestionType.PHRASE)
    weight = context.get_rationale_weight(question.state["writer"], question.state["options"])
    return _decide_at_weight(question, align_streams(prediction, rationale_prediction.get_hypotheses()), weight)


def _decide_at_weight(question: CurrentQuestion, scores: CandidateScores, weight: float) -> Decision:
    """Plain RED at λ = `weight`. The temperature grows with λ, so that a large λ does not inflate the confidence."""
    direct = question.context.profile.get_direct_calibrator(scores.question_type)
    scale = min(direct.scale, 2 / (1 + weight))
    bias = 0.0
    if scores.question_type in OPEN_TYPES:
        # As far as the rationale is trusted, the image stream's doubt of its answer is no sign of a third one.
        image_doubt = scores.image_logprobs[scores.rationale_logprobs.argmax()]
        bias = direct.bias + weight / (1 + weight) * (scale * image_doubt - 1)
    return decide(scores, direct.model_copy(update={"scale": scale, "weight": weight, "bias": bias}))


def _state_overruling(decision: Decision) -> str:
    if decision.rationale_value is None:
        return ""
    preferred, decided = (format_value(value).lower() for value in (decision.rationale_value, decision.value))
    return f'The reasoning points to "{preferred}", but weighed with the whole image the answer is "{decided}".'


def _answer_subquestions(question: CurrentQuestion) -> Answer | None:
    """Answer several short questions in one text in turn. Asked together, a model often answers only the first."""
    state, context = question.state, question.context
    subquestions = state["question_plan"]["subquestions"] if state["question_plan"] else []
    is_local_auto = context.method.uses_glance and not context.answers_remotely
    if (
        not (is_local_auto and 1 < len(subquestions) <= MAX_SUBQUESTIONS)
        or state["rationale"]
        or question.has_constrained_text
    ):
        return None
    plans = [plan_question(context.get_planner(), text) for text in subquestions]
    if any(get_question_type(plan.program) == QuestionType.TEXT for plan in plans):
        return None
    inputs = question.inputs
    texts, confidence = [], 1.0
    for text, plan in zip(subquestions, plans, strict=True):
        question_type = QuestionType.CHOICE if plan.choices else get_question_type(plan.program)
        inputs = inputs.with_question(text)
        prediction = question.predictor.predict(inputs.build_prompt, text, CandidateSet(question_type, plan.choices))
        decision = question.decide_directly(prediction)
        texts.append(format_value(decision.value))
        confidence *= decision.confidence
        inputs = replace(inputs, history=(*inputs.build_prompt(text), Message("assistant", (f"{texts[-1]}.",))))
    output = _create_output(question, "; ".join(texts) + ".")
    return Answer(output.text, output, confidence, "glance")


def _generate_answer(question: CurrentQuestion) -> Answer:
    """Decode the answer token by token from the method's streams."""
    state, context, generator = question.state, question.context, question.answer_generator
    method = _select_decoding_method(question)
    weight = context.get_rationale_weight(state["writer"], state["options"]) if method.uses_rationale_weight else None
    has_schema = generator.sampling_params.schema is not None
    must_choose = bool(state["choices"]) and not has_schema
    is_streamed = not context.settings.abstain_below and not must_choose  # abstaining may withdraw the text
    if must_choose:
        output = generator.choose(
            question.inputs, tuple(state["choices"]), method.streams, method.combiner, weight or 0
        )
    else:
        on_token = create_token_callback("answer") if is_streamed else raise_if_cancelled
        output = generator.answer(question.inputs, method.streams, method.combiner, weight or 0, on_token)
        emit_token_logprobs(output, method.streams)

    value = parse_answer(output.text, question.candidates)
    if has_schema:
        with suppress(ValueError):
            value = json.loads(output.text)
    elif question.program and question.candidates.question_type == QuestionType.TEXT and isinstance(value, str):
        value = output.text
    route = state["route"] if state["route"] == "text" else "answer"
    if (
        route == "answer"
        and context.method.uses_glance
        and not context.answers_remotely
        and method == METHODS["direct"]
    ):
        route = "glance"
    overruling = (
        "The answer is not the one that the rationale gives." if _contradicts_rationale(output, method, value) else ""
    )
    return Answer(value, output, output.confidence, route, weight, overruling, is_streamed)


def _select_decoding_method(question: CurrentQuestion) -> Method:
    state, method = question.state, question.context.method
    if state["route"] == "text" or (method.uses_rationale and state["rationale"] is None):
        return METHODS["direct"]
    if method.uses_glance and question.context.answers_remotely:
        return Method(("image and evidence" if state["writer"] == STEPS else "image and rationale",))
    if question.reading and state["writer"] == STEPS:
        is_direct = question.context.get_explicit_rationale_weight(state["options"]) == 0
        return METHODS["direct"] if is_direct else Method(("image and text",))
    # A trace that only locates the subject of a description holds nothing to decode the description from.
    return METHODS["direct"] if state["writer"] == STEPS else method


def _contradicts_rationale(output: CompletionOutput, method: Method, value: Any) -> bool:
    """Return whether the rationale stream rejects a short answer, or the yes or no that starts a long one."""
    if "rationale" not in method.streams or len(method.streams) == 1:
        return False
    tokens = [token for token in output.tokens if any(map(str.isalnum, token.text))]
    if isinstance(value, bool):
        tokens = tokens[:1]
    stream_index = method.streams.index("rationale")
    is_rejected = any(token.stream_logprobs[stream_index] < CONTRADICTION_LOGPROB for token in tokens)
    return is_rejected and len(tokens) <= MAX_SHORT_ANSWER_TOKENS


def _create_output(
    question: CurrentQuestion, text: str, short_text: str = "", prompt_tokens: int | None = None
) -> CompletionOutput:
    """Return composed `text` within the caller's token limit and stop sequences. `short_text` may take its place."""
    generator = question.answer_generator
    count_tokens, sampling_params = generator.local_model.count_tokens, generator.sampling_params
    if count_tokens(text) > sampling_params.max_tokens:
        text = short_text or text
    for stop in filter(None, sampling_params.stop):
        text = text.partition(stop)[0].rstrip()
    cut_off = count_tokens(text) > sampling_params.max_tokens
    while count_tokens(text) > sampling_params.max_tokens:
        text = text[:-1].rstrip()
    return CompletionOutput(text, count_tokens(text), cut_off, prompt_tokens=prompt_tokens)


def _collect_notes(question: CurrentQuestion, answer: Answer) -> list[str]:
    state = question.state
    notes = []
    if state["remote_failure"]:
        notes.append(f"fallback: the local model wrote the rationale, because {state['remote_failure']}")
    for tool, error in state["tool_errors"].items():
        if tool != "rationale_model":
            effect = "no text was read" if tool == "recognizer" else "the program was not run"
            notes.append(f"{effect}, because of the {tool}: {error}")
    plan = state["question_plan"]
    uses_plan = question.context.method.uses_glance and state["writer"] != SUPPLIED and not question.reading
    if plan and plan["skip_reason"] and uses_plan:
        notes.append(f"the program was not run, because {plan['skip_reason']}")
    if state["execution"] and "error" in state["execution"]:
        notes.append(f"the program stopped at {state['execution']['error']}")
    if state["rationale_cut_off"]:
        notes.append("the rationale was cut off at its token limit")
    if state["check"] and state["check"]["problem"]:
        notes.append(f"the rationale failed its check: {state['check']['problem']}")
    if answer.overruling:
        notes.append(answer.overruling[0].lower() + answer.overruling[1:].removesuffix("."))
    if answer.output.cut_off:
        notes.append("the answer was cut off at its token limit")
    return notes
