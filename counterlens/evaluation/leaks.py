"""Detection of test images in a pair store."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from counterlens.datasets.embedded_images import load_table_images
from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.errors import InputError, SetupError
from counterlens.images.loading import ImageInput
from counterlens.retrieval.store import PairStore

DUPLICATE_CORRELATION = 0.97  # two thumbnails with at least this correlation count as one image
THUMBNAIL_EDGE = 16


def check_store_leakage(store: PairStore, items: Sequence[EvaluationItem]) -> None:
    """Raise `SetupError` if the training split of `store` holds an image of `items`.

    Images are compared by digest, by recorded source and by thumbnail, which detects a resized or re-encoded copy.
    """
    train_pairs = [pair for pair in store if pair.split == "train"]  # no other split is retrieved
    store_digests = {digest for pair in train_pairs for digest in pair.images}
    original_digests = {pair.original.image for pair in train_pairs}
    thumbnails = np.array([_create_thumbnail(store.load_image(digest)) for digest in original_digests])
    thumbnails = thumbnails.reshape(-1, THUMBNAIL_EDGE**2)
    items_by_source = {source: item for item in items for source in item.images}
    for source, item in items_by_source.items():
        try:
            image = ImageInput.read(*load_table_images([source]))
            is_identical = {image.digest, item.metadata.get("source_image")} & store_digests
            correlations = [thumbnails @ _create_thumbnail(page) for page in image.split_pages()]
            is_leaked = is_identical or (np.array(correlations) >= DUPLICATE_CORRELATION).any()
        except InputError:
            continue  # the item reports this error when it is answered
        if is_leaked:
            name = source.name if isinstance(source, Path) else f"of item {item.id}"
            raise SetupError(f"{store.directory}: holds the test image {name}, or a copy of it; use another store")


def _create_thumbnail(image: ImageInput) -> np.ndarray:
    """Return a zero-mean, unit-norm vector of gray levels."""
    thumbnail = image.decode().convert("L").resize((THUMBNAIL_EDGE, THUMBNAIL_EDGE), Image.Resampling.BOX)
    pixels = np.asarray(thumbnail, dtype=np.float32).ravel()
    centered = pixels - pixels.mean()
    return centered / (np.linalg.norm(centered) + 1e-6)
