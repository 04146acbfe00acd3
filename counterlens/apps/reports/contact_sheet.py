"""Render pairs side by side as a self-contained HTML page."""

from collections.abc import Sequence
from html import escape

from counterlens.apps.reports.thumbnails import encode_thumbnail
from counterlens.programs.pairs import Example, Pair
from counterlens.programs.schema import format_program
from counterlens.retrieval.store import PairStore

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; overflow-wrap: anywhere }
body { margin: min(2em, 3vw); color: light-dark(#1c2330, #e9ebf0); background: light-dark(#f4f5f7, #0f1115) }
main { display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(min(34em, 100%), 1fr)) }
article { display: grid; gap: .6em; grid-template-columns: 1fr 1fr; padding: 1em; border-radius: 8px }
article { background: light-dark(#fff, #181b21) }
header { grid-column: span 2 } figure { margin: 0 } img { width: 100%; max-height: 14em; object-fit: contain }
small, code { display: block; color: light-dark(#5b6577, #9ba3b3); font-size: 12px }
"""


def render_contact_sheet(store: PairStore, pairs: Sequence[Pair]) -> str:
    """Return an HTML page with a card for each of `pairs`, whose images are read from `store`."""
    title = escape(f"{len(pairs)} of {len(store)} pairs in {store.directory.name}")
    cards = "\n".join(_render_card(store, pair) for pair in pairs)
    viewport = '<meta name="viewport" content="width=device-width, initial-scale=1">'
    head = f'<!doctype html><meta charset="utf-8">{viewport}<title>{title}</title><style>{_STYLE}</style>'
    return f"{head}<h1>{title}</h1><main>{cards}</main>"


def _render_card(store: PairStore, pair: Pair) -> str:
    provenance = f"{pair.source}, {pair.split}"
    if pair.model_labelled:
        provenance += ", model-labelled"
    edits = ", ".join(pair.edits) or "no edit"
    header = f"<header><b>{escape(edits)}</b><small>{escape(provenance)}</small></header>"
    figures = "".join(_render_figure(store, side, example) for side, example in pair.sides.items())
    return f"<article>{header}{figures}</article>"


def _render_figure(store: PairStore, side: str, example: Example) -> str:
    image_tag = f'<img alt="{side}" src="{encode_thumbnail(store.load_image(example.image), 400)}">'
    program = escape(format_program(example.program))
    caption = f"{escape(example.question)} <b>{escape(example.answer)}</b><code>{program}</code>"
    return f"<figure>{image_tag}<figcaption>{caption}</figcaption></figure>"
