"""Runs a question's program on its images, and records the outcome in the state."""

from collections.abc import Sequence
from typing import Any

from counterlens.decoders.messages import get_prompt_images
from counterlens.errors import SetupError
from counterlens.execution.interpreter import Execution, run_program
from counterlens.execution.trace import StepEvidence, build_scene_graph, collect_evidence, format_sentences
from counterlens.execution.values import Distribution
from counterlens.execution.visual_backend import VisualBackend
from counterlens.graph.question import CurrentQuestion
from counterlens.graph.state import Update
from counterlens.images.loading import ImageInput, locate_page
from counterlens.programs.scene_json import scene_graph_to_json


def execute_question(question: CurrentQuestion) -> Update:
    """Return the `evidence` and `execution` of `question`. If a tool cannot be loaded, return its error."""
    context, inputs, prediction = question.context, question.inputs, question.prediction
    try:
        detector = context.get_detector()
    except SetupError as error:
        return {"tool_errors": question.state["tool_errors"] | {"detector": str(error).partition(";")[0]}}
    current_digests = {image.digest for image in inputs.images}
    earlier_digests = {image.digest for image in get_prompt_images(inputs.history)} - current_digests
    backend = VisualBackend(inputs.images, detector, context.get_question_tool(), len(earlier_digests))
    execution = run_program(question.covering_program, backend, prediction.get_hypotheses() if prediction else None)

    step_evidence = collect_evidence(execution)
    evidence = convert_evidence_to_json(step_evidence, inputs.images)
    traces = {
        "sentences": format_sentences(step_evidence),
        "scene_graph": scene_graph_to_json(build_scene_graph(execution)),
    }
    return {"evidence": evidence, "execution": traces | _summarize_outcome(execution)}


def convert_evidence_to_json(evidence: Sequence[StepEvidence], pages: Sequence[ImageInput]) -> list[dict[str, Any]]:
    """Return `evidence` as a result's items. An index into `pages` becomes an input's `image` and its `page`."""
    items = [item.to_json() for item in evidence]
    for item in items:
        item["image"], page = locate_page(pages, item["image"])
        if page is not None:
            item["page"] = page
    return items


def _summarize_outcome(execution: Execution) -> dict[str, Any]:
    """Return what the decision needs of `execution`: a missing object, an error, or the last step's distribution."""
    if execution.missing:
        return {"missing": {"noun": execution.missing.noun, "probability": execution.missing.probability}}
    if execution.error:
        return {"error": execution.describe_error()}
    result = execution.values[-1]
    assert isinstance(result, Distribution), "a valid program ends in an answer"
    return {
        "candidates": [[value, float(probability)] for value, probability in result.probabilities.items()],
        "deciding_step": _find_deciding_step(execution),
        "source": str(result.source),
        "reliability": float(result.reliability),
    }


def _find_deciding_step(execution: Execution) -> int:
    """Return the index of the step whose value the answer is: the true branch of an Or, or the false one of an And."""
    values: Any = execution.values
    index = len(values) - 1
    while (step := execution.program[index]).function == ("Or" if values[-1].mode else "And"):
        index = max(step.inputs, key=lambda input_index: values[input_index].get_probability(values[-1].mode))
    return index
