"""Export pairs as JSON Lines, with their images in a directory next to the file."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from counterlens.programs.pairs import Pair
from counterlens.retrieval.store import PairStore
from counterlens.runtime.files import write_atomically
from counterlens.runtime.jobs import JsonlWriter

Row = dict[str, Any]


def export_pairs(store: PairStore, pairs: Iterable[Pair], output_path: Path, *, as_questions: bool = False) -> int:
    """Write `pairs` to a JSON Lines file, and return the number of rows.

    Args:
        store: The store that contains the pairs' images.
        pairs: The pairs to export.
        output_path: The file to write. Images are copied to the directory `<stem>-images` next to it.
        as_questions: Write one row per side, as `batch` reads it, instead of one per pair, as `pairs import` does.
    """
    image_directory = output_path.with_name(f"{output_path.stem}-images")
    image_directory.mkdir(parents=True, exist_ok=True)
    relative_paths: dict[str, str] = {}
    rows: list[Row] = []
    for pair in pairs:
        side_rows = {}
        for side, example in pair.sides.items():
            if example.image not in relative_paths:
                file_name = _copy_image(store, example.image, image_directory)
                relative_paths[example.image] = f"{image_directory.name}/{file_name}"
            side_rows[side] = example.model_dump(mode="json") | {"image": relative_paths[example.image]}
        if as_questions:
            rows += _build_question_rows(pair, side_rows)
        else:
            rows.append(_build_pair_row(pair, side_rows))
    JsonlWriter(output_path).rewrite(rows)
    return len(rows)


def _build_pair_row(pair: Pair, side_rows: dict[str, Row]) -> Row:
    counterfactual = {f"counterfactual_{name}": value for name, value in side_rows.get("counterfactual", {}).items()}
    metadata = pair.model_dump(exclude={"original", "counterfactual"})
    return {"id": pair.id, **side_rows["original"], **counterfactual, **metadata}


def _build_question_rows(pair: Pair, side_rows: dict[str, Row]) -> list[Row]:
    metadata = {"pair": pair.id, "edit": ", ".join(pair.edits), "source_image": pair.source_image}
    rows = []
    for side, side_row in side_rows.items():
        question_fields = {key: side_row[key] for key in ("image", "question", "answer")}
        rows.append({"id": f"{pair.id}-{side}", "side": side, **metadata, **question_fields})
    return rows


def _copy_image(store: PairStore, digest: str, image_directory: Path) -> str:
    """Copy the image `digest` to `image_directory`, and return its file name."""
    data = store.load_image(digest).data
    extension = "png" if Image.open(io.BytesIO(data)).format == "PNG" else "jpg"
    file_name = f"{digest[:20]}.{extension}"
    write_atomically(image_directory / file_name, data)
    return file_name
