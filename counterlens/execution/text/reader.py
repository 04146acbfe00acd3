"""`TextReader`: answers a question from the text in images."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from counterlens.decoders.base import LocalModel, TokenCallback
from counterlens.decoders.messages import create_user_prompt
from counterlens.decoders.types import SamplingParams
from counterlens.execution.text.fields import find_requested_field, is_absent_field
from counterlens.execution.text.matching import normalize_text
from counterlens.execution.text.page import Line, PageText, score_pages
from counterlens.execution.text.resolution import compute_legible_edge, crop_lines, get_close_up_edge
from counterlens.execution.text.spelling import Reading, create_reading
from counterlens.execution.tools.ocr import TextRecognizer, TextSpan
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB, MemoryCache

MAX_CONTEXT_CHARACTERS = 450
MAX_ANSWER_TOKENS = 96
CLOSE_UP_LINE_COUNT = 10
CLOSE_UP_THRESHOLD = 0.7  # a reading that is less probable gets a closer look
MIN_TEXT_LAYER_ROWS = 5  # fewer may be just the header and footer of a scan
FIELD_PROBABILITY = 0.92
_SPAN_BYTES = 4096  # with its share of the embeddings and cells


@dataclass(frozen=True)
class Page:
    """An `image` with its `text`, and its `index` among the question's images."""

    index: int
    image: ImageInput
    text: PageText


class TextReader:
    """Reads images with a recognizer, and has a model pick the answer out of what was read.

    Args:
        recognizer: Finds and reads the text.
        model: The answering model. None for a remote model, with which `read` is not available.
        fill: Returns the prompt of a name in `prompts.toml`, with the keyword arguments as its fields.
    """

    def __init__(self, recognizer: TextRecognizer, model: LocalModel | None, fill: Callable[..., str]) -> None:
        self._recognizer = recognizer
        self._model = model
        self._fill = fill
        self._page_texts: MemoryCache[PageText] = MemoryCache(64 * MIB)

    def load_page(self, index: int, image: ImageInput) -> Page:
        """Return `image` with its text, which is recognized once."""
        text = self._page_texts.get(image.digest)
        if text is None:
            text = PageText(self._recognizer.recognize(image))
            self._page_texts.put(image.digest, text, _SPAN_BYTES * (len(text.spans) + 1))
        return Page(index, image, text)

    def preview_page(self, index: int, image: ImageInput) -> Page:
        """Like `load_page`, but a page of a long PDF gets its text layer, which takes milliseconds.

        A text layer may hold text that is not visible, so it only chooses among pages and is never quoted.
        """
        key = image.digest, "text layer"
        text = self._page_texts.get(key)
        if text is None:
            lines = [] if image.page_index is None else image.extract_text_lines()
            text = PageText([TextSpan(*line) for line in lines])
            self._page_texts.put(key, text, _SPAN_BYTES * (len(lines) + 1))
        return Page(index, image, text) if len(text.rows) >= MIN_TEXT_LAYER_ROWS else self.load_page(index, image)

    def read(self, page: Page, question: str, on_token: TokenCallback | None = None) -> Reading | None:
        """Return the answer to `question` on `page`, or None if it asks for a field that the page does not have.

        The model first gets one tile and the most relevant lines. If that leaves doubt, it gets a close-up.
        `on_token` is called while the model runs, and can cancel it by raising.
        """
        field = find_requested_field(page.text, question)
        if field:
            return Reading(field.text, FIELD_PROBABILITY, field.box)
        lines = page.text.select_lines(question, MAX_CONTEXT_CHARACTERS)
        close_up_is_allowed = page.image.edge is None
        readings = []
        if lines or not close_up_is_allowed:
            readings.append(self._ask_model(page.image, lines, page, question, on_token))
            if is_absent_field(page.text, question, readings[0].box):
                return None
        if close_up_is_allowed and not (readings and readings[0].probability >= CLOSE_UP_THRESHOLD):
            readings.append(self._ask_model(self._create_close_up(page, question), [], page, question, on_token))
        best = max(readings, key=lambda reading: reading.probability)
        if len(readings) > 1 and normalize_text(readings[0].text) == normalize_text(readings[1].text):
            return replace(best, probability=max(best.probability, CLOSE_UP_THRESHOLD))
        return best

    def _ask_model(
        self, image: ImageInput, lines: Sequence[Line], page: Page, question: str, on_token: TokenCallback | None
    ) -> Reading:
        text = self._fill("read", question=question)
        if lines:
            text = self._fill("with-text", text="\n".join(line.text for line in lines), question=text)
        prompt = create_user_prompt(image, text)
        output = self._get_model().generate(prompt, SamplingParams(MAX_ANSWER_TOKENS), on_token)
        return create_reading(output, page.text, question)

    def _create_close_up(self, page: Page, question: str) -> ImageInput:
        """Crop a document to the relevant passage. A chart or a photograph gets more tiles, if that is enough."""
        model = self._get_model()
        edge = get_close_up_edge(model)
        if page.text.lines and not page.text.chart_cells:
            line_boxes = [line.box for line in page.text.find_passage(question, CLOSE_UP_LINE_COUNT)]
            legible_edge = compute_legible_edge(page.image, Box(0, 0, 1, 1), line_boxes)
            if page.text.is_document or edge < legible_edge < max(page.image.size):
                return crop_lines(page.image, line_boxes, model)
        return replace(page.image, edge=edge)

    def _get_model(self) -> LocalModel:
        assert self._model is not None, "a remote model gets the text in its prompt"
        return self._model


def rank_pages(pages: Sequence[Page], question: str) -> list[Page]:
    """Return `pages` by their relevance to `question`, best first. A page that it names by number comes first."""
    if len(pages) == 1:
        return list(pages)
    named_page = re.search(r"\bpage (\d{1,4})\b|\b(first|last) page\b", question, re.IGNORECASE)
    if named_page:
        position = {"first": 1, "last": len(pages)}.get((named_page[2] or "").lower()) or int(named_page[1])
    else:
        position = None
    scores = score_pages([page.text for page in pages], question)
    order = sorted(range(len(pages)), key=lambda index: (index + 1 != position, -scores[index]))
    return [pages[index] for index in order]
