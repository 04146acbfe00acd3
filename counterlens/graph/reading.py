"""The reading route of `auto`: questions about the text in images."""

from collections.abc import Sequence
from typing import Any

from counterlens.errors import SetupError
from counterlens.execution.text.answers import TextAnswer, answer_from_page
from counterlens.execution.text.layout import merge_boxes
from counterlens.execution.text.modes import ReadingMode, is_text_program, select_reading_mode
from counterlens.execution.text.operators import TextBackend
from counterlens.execution.text.reader import Page, rank_pages
from counterlens.execution.text.resolution import get_close_up_edge, select_image_edge
from counterlens.execution.trace import StepEvidence, format_sentences
from counterlens.execution.values import Observation
from counterlens.graph.events import raise_if_cancelled
from counterlens.graph.evidence import convert_evidence_to_json
from counterlens.graph.question import CurrentQuestion
from counterlens.graph.state import Update
from counterlens.images.loading import locate_page
from counterlens.programs.schema import OPEN_ENDED, Step, parse_image_filter

MAX_SHOWN_PAGES = 4
MAX_PROMPT_CHARACTERS = 4000
_READ_PAGE = Step(function="Read", args=("page",))


def select_reading(question: CurrentQuestion) -> Update:
    """Return the `reading` of `question` if it is about text, the recognizer's error if that fails, or nothing."""
    try:
        pages = _preview_pages(question)
    except SetupError as error:
        return {"tool_errors": question.state["tool_errors"] | {"recognizer": str(error).partition(";")[0]}}
    program = question.program if is_text_program(question.program) else question.covering_program or OPEN_ENDED
    mode = select_reading_mode([page.text for page in pages], question.standalone_text, program)
    return {} if mode == ReadingMode.NONE else {"reading": {"mode": str(mode)}}


def execute_reading(question: CurrentQuestion, mode: ReadingMode) -> Update:
    """Return the evidence of `question` and the pages that later prompts show, with the answer if it can be read."""
    pages = rank_pages(_preview_pages(question), question.standalone_text)
    answer = _read_answer(question, pages[0]) if mode == ReadingMode.VALUE else None
    reading: dict[str, Any] = {"mode": str(mode)}
    if answer:
        step_evidence = answer.evidence
        reading["answer"] = {"value": answer.value, "text": answer.text, "confidence": answer.confidence}
    else:
        step_evidence = _quote_pages(question, pages, mode)
    shown_pages = sorted(pages[: 1 if answer else MAX_SHOWN_PAGES], key=lambda page: page.index)
    is_full_page = mode == ReadingMode.PAGE and len(shown_pages) == 1
    reading["views"] = [[page.index, _select_edge(question, page, is_full_page)] for page in shown_pages]
    sentences = format_sentences(step_evidence)
    return {
        "reading": reading,
        "evidence": convert_evidence_to_json(step_evidence, question.inputs.images),
        "execution": {"sentences": sentences, "scene_graph": sentences},
    }


def _preview_pages(question: CurrentQuestion) -> list[Page]:
    """Return the pages of the question's images, or of the one image that it names."""
    reader, images = question.context.get_text_reader(), question.inputs.images
    file_indices = [locate_page(images, index)[0] for index in range(len(images))]
    plan, file_count = question.state["question_plan"], len(set(file_indices))
    named_index = parse_image_filter(plan["image_filter"]) if plan else None
    is_named = named_index is not None and -file_count <= named_index < file_count
    pages = []
    for index, image in enumerate(images):
        raise_if_cancelled()
        if named_index is None or not is_named or file_indices[index] == named_index % file_count:
            pages.append(reader.preview_page(index, image))
    return pages


def _read_answer(question: CurrentQuestion, page: Page) -> TextAnswer | None:
    """Return the answer from `page`, or None if the model has to write it with the text in its prompt."""
    plan, candidates = question.state["question_plan"], question.candidates
    if question.context.answers_remotely or question.has_constrained_text or (plan and plan["subquestions"]):
        return None
    text = question.standalone_text
    if candidates.is_closed:
        text = f"{text} ({' or '.join(candidates.choices)})"
    reader = question.context.get_text_reader()
    backend = TextBackend(reader, reader.load_page(page.index, page.image), text, raise_if_cancelled)
    answer = answer_from_page(backend, question.covering_program)
    if not candidates.choices:
        return answer
    choice = candidates.find_choice(answer.text) or candidates.find_choice(answer.value)
    if choice is None:
        return None if candidates.is_closed else answer
    return TextAnswer(choice, choice, answer.confidence, answer.evidence)


def _quote_pages(question: CurrentQuestion, pages: Sequence[Page], mode: ReadingMode) -> list[StepEvidence]:
    """Return the lines that are most relevant to `question`. A request about a document gets some of each page."""
    quoted_pages = pages if mode == ReadingMode.PAGE else pages[:MAX_SHOWN_PAGES]
    observations = []
    for page in sorted(quoted_pages, key=lambda page: page.index):
        raise_if_cancelled()
        text = question.context.get_text_reader().load_page(page.index, page.image).text
        lines = text.select_lines(question.standalone_text, MAX_PROMPT_CHARACTERS // len(quoted_pages))
        if lines:
            heading = f"Page {page.index + 1}:\n" if len(pages) > 1 else ""
            quotation = heading + "\n".join(line.text for line in lines)
            observations.append(Observation(quotation, 1.0, page.index, merge_boxes(line.box for line in lines)))
    return [StepEvidence(_READ_PAGE, observation) for observation in observations]


def _select_edge(question: CurrentQuestion, page: Page, is_full_page: bool) -> int | None:
    """Only a request about one whole page gets every tile."""
    if page.image.edge or question.context.answers_remotely:
        return page.image.edge
    model = question.answer_generator.local_model
    edge = select_image_edge(page.image.size, model)
    return edge if is_full_page else min(edge, get_close_up_edge(model))
