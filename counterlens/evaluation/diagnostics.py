"""The RED paper's diagnostics, which measure how far one answer depends on its rationale."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterlens.agents.answer_generator import AnswerGenerator
from counterlens.agents.question_context import QuestionContext
from counterlens.decoders.base import AttentionAttributor
from counterlens.errors import SetupError
from counterlens.graph.context import GraphContext
from counterlens.graph.inputs import validate_input
from counterlens.graph.profile import OWN
from counterlens.graph.settings import Settings
from counterlens.graph.state import SUPPLIED

RED_STREAMS = ("image", "rationale")
JOINT_STREAM = "image and rationale"


def explain_answer(
    settings: Settings, images: Sequence[Path], question: str, stronger_rationale: str | None = None
) -> dict[str, Any]:
    """Return per-token probabilities, attention shares, and the answers under different rationales.

    Args:
        settings: Selects the model, which must be local.
        images: The image files.
        question: The question about `images`.
        stronger_rationale: A better rationale than the model's own. Defaults to that of `settings.rationale_model`.
    """
    inputs = validate_input({"images": list(images), "question": question, "rationale": stronger_rationale})
    if settings.answers_remotely:
        raise SetupError("explaining needs a local model; pass the remote one as rationale_model")
    context = GraphContext(settings)
    question_context = QuestionContext(context.load_images(images), inputs["question"])
    rationales = _generate_rationales(context, question_context, inputs["rationale"])
    weight = context.get_rationale_weight(SUPPLIED, {})  # the same λ for all rationales, so that they are comparable
    generator = context.create_answer_generator({})
    with_own_rationale = replace(question_context, rationale=rationales["own"])
    return {
        "direct": generator.answer(question_context, ("image",)).text,
        "rationale_weight": weight,
        "support": _compute_token_probabilities(generator, with_own_rationale, weight),
        **_compute_attention_report(generator, with_own_rationale),
        "swap": {
            source: _generate_cot_and_red_answers(generator, replace(question_context, rationale=rationale), weight)
            for source, rationale in rationales.items()
        },
    }


def _generate_rationales(
    context: GraphContext, question_context: QuestionContext, stronger_rationale: str | None
) -> dict[str, str]:
    """Return the model's own rationale, a stronger one if there is one, and one for an unrelated question."""
    local_generator = context.get_local_rationale_generator()
    rationales = {"own": local_generator.generate(question_context).text}
    if not stronger_rationale and context.writer_name != OWN:
        stronger_rationale = context.get_rationale_generator().generate(question_context).text
    if stronger_rationale:
        rationales["stronger"] = stronger_rationale
    rationales["random"] = local_generator.generate(_sample_stored_question(context, question_context.question)).text
    return rationales


def _sample_stored_question(context: GraphContext, seed: str) -> QuestionContext:
    store = context.get_selector().store
    if not len(store):
        raise SetupError(f"{store.directory}: holds no pair to take a random rationale from")
    pair = store.get_pair_at(random.Random(seed).randrange(len(store)))
    few_shot_example = context.load_examples(pair.id)[0]
    return QuestionContext([few_shot_example.image], few_shot_example.example.question)


def _compute_token_probabilities(
    generator: AnswerGenerator, question_context: QuestionContext, weight: float
) -> list[dict[str, Any]]:
    """Return the probability of each token of RED's answer in each stream."""
    rows = []
    for token in generator.answer(question_context, RED_STREAMS, "red", weight).tokens:
        if token.text:
            probabilities = [round(math.exp(logprob), 4) for logprob in token.stream_logprobs]
            rows.append({"text": token.text, **dict(zip(RED_STREAMS, probabilities, strict=True))})
    return rows


def _generate_cot_and_red_answers(
    generator: AnswerGenerator, question_context: QuestionContext, weight: float
) -> dict[str, str]:
    return {
        "rationale": question_context.rationale,
        "cot": generator.answer(question_context, (JOINT_STREAM,)).text,
        "red": generator.answer(question_context, RED_STREAMS, "red", weight).text,
    }


def _compute_attention_report(generator: AnswerGenerator, question_context: QuestionContext) -> dict[str, Any]:
    """Return the attention shares of each stream, or the reason why the model has none."""
    try:
        streams = (*RED_STREAMS, JOINT_STREAM)
        return {"attention": {name: _compute_attention_shares(generator, question_context, name) for name in streams}}
    except SetupError as error:
        return {"attention": {}, "attention_error": str(error)}


def _compute_attention_shares(
    generator: AnswerGenerator, question_context: QuestionContext, stream: str
) -> dict[str, float]:
    """Return the percentages of the image, rationale and question tokens of `stream`, excluding template tokens."""
    model = generator.model
    assert isinstance(model, AttentionAttributor)
    tokens = generator.answer(question_context, (stream,)).tokens
    output_token_ids = [token.id for token in tokens if token.text] or [tokens[0].id]
    attribution = model.compute_attribution(generator.build_stream(stream, question_context), output_token_ids)
    totals = {"image": attribution.image_score}
    ablations = {
        "rationale": replace(question_context, rationale=""),
        "question": replace(question_context, question=""),
    }
    for field_name, ablated_context in ablations.items():
        ablated_token_ids = model.tokenize_prompt(generator.build_stream(stream, ablated_context))
        totals[field_name] = sum(attribution.scores[_find_removed_span(attribution.token_ids, ablated_token_ids)])
    return {name: round(100 * total / sum(totals.values()), 1) for name, total in totals.items()}


def _find_removed_span(token_ids: list[int], ablated_token_ids: list[int]) -> slice:
    """Return the span of `token_ids` between its common prefix and its common suffix with `ablated_token_ids`."""
    start = _get_common_prefix_length(token_ids, ablated_token_ids)
    suffix_length = _get_common_prefix_length(token_ids[start:][::-1], ablated_token_ids[start:][::-1])
    return slice(start, len(token_ids) - suffix_length)


def _get_common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (first_id, second_id) in enumerate(zip(first, second, strict=False)):
        if first_id != second_id:
            return index
    return min(len(first), len(second))
