"""The HTTP routes of the review page, on which a person accepts or corrects the cells of an extracted table."""

import asyncio
import uuid
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ConfigDict, Field

from counterlens.apps.reports.thumbnails import create_thumbnail
from counterlens.apps.ui.evidence import MAX_TEXT_LINE_HEIGHT, EvidenceStep, Figure, arrange_evidence
from counterlens.apps.ui.view import render_template
from counterlens.apps.ui.web import create_page_app, parse_json_body
from counterlens.batch.extraction.table import Cell, ExtractionTable, format_cell_value
from counterlens.datasets.values import find_quantities, parse_dates, parse_quantity
from counterlens.graph.inputs import MAX_CHARACTERS
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput

_CROP_EDGE = 720
_FIGURE_EDGE = 1600
# Fractions of the image's size. The crop of a line of text extends to the left, to include the value's label.
_CROP_MARGIN = 0.02
_MIN_TEXT_CROP_WIDTH = 0.78

router = APIRouter()


class ReviewBody(BaseModel):
    """A decision on a cell. A `correction` of null accepts the value, and "" empties the cell."""

    model_config = ConfigDict(extra="forbid")

    session_id: str
    correction: str | None = Field(max_length=MAX_CHARACTERS)


class ReviewSession:
    """The review of `table`.

    Attributes:
        id: Identifies this order of `cells`. A page from an earlier server may number the cells differently.
        cells: A snapshot of `table.cells`, which takes time proportional to the table's size to compute.
    """

    def __init__(self, table: ExtractionTable) -> None:
        self.id = uuid.uuid4().hex
        self.table = table
        self.cells = table.cells

    @property
    def reviewed_count(self) -> int:
        """The number of cells that have been accepted or corrected."""
        return sum(cell.reviewed for cell in self.cells)

    def save_decision(self, cell: Cell, correction: str | None) -> Cell:
        """Accept `cell` if `correction` is None, and otherwise correct it. Return the reviewed cell."""
        cell = self.table.accept(cell) if correction is None else self.table.correct(cell, correction)
        self.cells = self.table.cells
        return cell


def build_review_app(table: ExtractionTable, api_key: str | None = None) -> FastAPI:
    """Return the review page's ASGI app.

    Args:
        table: The table to review. Each decision is saved to it immediately.
        api_key: The password. If it is None, only requests from and for localhost are answered.
    """
    app = create_page_app(api_key)
    app.state.session = ReviewSession(table)
    app.include_router(router)
    return app


def _get_session(request: Request) -> ReviewSession:
    return request.app.state.session


Session = Annotated[ReviewSession, Depends(_get_session)]


def _get_cell(session: Session, cell_index: int) -> Cell:
    if not 0 <= cell_index < len(session.cells):
        raise HTTPException(404, f"the table has no cell {cell_index}")
    return session.cells[cell_index]


CurrentCell = Annotated[Cell, Depends(_get_cell)]


@router.get("/")
def get_page(session: Session) -> HTMLResponse:
    """Return the page. It lists the unreviewed cells from the least confident, and then the reviewed ones."""
    cell_order = sorted(range(len(session.cells)), key=lambda cell_index: session.cells[cell_index].reviewed)
    page = render_template("review.html", session=session, table=session.table, cell_order=cell_order)
    return HTMLResponse(page.encode(errors="replace"))


@router.get("/cells")
def get_rows(session: Session, index: Annotated[list[int], Query(max_length=100)]) -> list[str]:
    """Return the HTML row of the cell at each `index`."""
    return [_render_row(cell_index, _get_cell(session, cell_index)) for cell_index in index]


@router.put("/cells/{cell_index}")
async def review_cell(session: Session, cell_index: int, cell: CurrentCell, request: Request) -> dict[str, Any]:
    """Accept or correct a cell, save the table, and return the cell's new row."""
    body = await parse_json_body(request, ReviewBody)
    if body.session_id != session.id:
        raise HTTPException(409, "the server was restarted after this page was opened; reload the page")
    cell = await asyncio.to_thread(session.save_decision, cell, body.correction)
    return {"row": _render_row(cell_index, cell), "reviewedCount": session.reviewed_count}


@router.get("/cells/{cell_index}/crop")
def get_crop(session: Session, cell: CurrentCell) -> Response:
    """Return the region that the cell's value came from, or the whole image if its evidence has no box."""
    figure, region = _locate_value(session.table, cell)
    return Response(create_thumbnail(figure.image, _CROP_EDGE, region), media_type="image/jpeg")


@router.get("/cells/{cell_index}/image")
def get_image(session: Session, cell: CurrentCell) -> Response:
    """Return the whole image or page that the cell's value came from."""
    figure, _ = _locate_value(session.table, cell)
    return Response(create_thumbnail(figure.image, _FIGURE_EDGE), media_type="image/jpeg")


@router.get("/cells/{cell_index}/figure")
def get_figure(session: Session, cell_index: int, cell: CurrentCell) -> str:
    """Return the HTML of the cell's whole image, with its evidence boxes."""
    figure, _ = _locate_value(session.table, cell)
    return render_template("review_figure.html", figure=figure, cell_index=cell_index)


def _render_row(cell_index: int, cell: Cell) -> str:
    return render_template("review_row.html", cell_index=cell_index, cell=cell, text=format_cell_value(cell.value))


def _locate_value(table: ExtractionTable, cell: Cell) -> tuple[Figure, Box | None]:
    """Return the figure that the value of `cell` came from, and the region to crop from it."""
    images = [ImageInput.open(source) for source in table.load_images(cell)]
    steps, figures = arrange_evidence(images, cell.evidence)
    source = _find_source_boxes(steps, format_cell_value(cell.value))
    if source is None:
        return figures[0], None
    image, boxes = source
    return next(figure for figure in figures if figure.image is image), _compute_crop_region(boxes)


def _compute_crop_region(boxes: list[Box]) -> Box:
    left = min(box.left for box in boxes) - _CROP_MARGIN
    top = min(box.top for box in boxes) - _CROP_MARGIN
    right = max(box.right for box in boxes) + _CROP_MARGIN
    bottom = max(box.bottom for box in boxes) + _CROP_MARGIN
    if all(box.height < MAX_TEXT_LINE_HEIGHT for box in boxes):
        left = min(left, right - _MIN_TEXT_CROP_WIDTH)
    return Box(max(left, 0), max(top, 0), min(right, 1), min(bottom, 1))


def _find_source_boxes(steps: list[EvidenceStep], value_text: str) -> tuple[ImageInput, list[Box]] | None:
    """Return an image and boxes from the last step that has any: the first that quotes `value_text`, or else all."""
    for step in reversed(steps):
        items = [item for item in step.items if item.box]
        if items:
            items = [item for item in items if _quotes_value(item.text, value_text)][:1] or items
            return items[0].image, [item.box for item in items if item.box and item.image is items[0].image]
    return None


def _quotes_value(text: str, value_text: str) -> bool:
    """Return whether `text` contains the value. A number or a date may be spelled in another way."""
    if quantity := parse_quantity(value_text):
        return quantity.value in [other.value for other in find_quantities(text)]
    if dates := parse_dates(value_text):
        return not set(dates.values()).isdisjoint(parse_dates(text).values())
    return bool(value_text) and value_text.casefold() in text.casefold()
