"""Sentence embeddings, from sentence-transformers."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import batched
from typing import Any

import numpy as np

from counterlens.runtime.compute_thread import DynamicBatcher, run_on_compute_thread
from counterlens.runtime.hub import load_pretrained
from counterlens.runtime.lazy import LazyModel

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDING_DIM = 384
_MAX_SEQUENCE_LENGTH = 128  # the vectors that existing stores cache were computed with it
_BATCH_SIZE = 256


def load_sentence_transformer() -> Any:
    """Return a new `SentenceTransformer` of `EMBEDDING_MODEL`. It is fp32, so stored vectors match on any machine."""
    from sentence_transformers import SentenceTransformer  # takes seconds to import

    model = load_pretrained(SentenceTransformer, EMBEDDING_MODEL, device="cpu", model_kwargs={"use_safetensors": True})
    model.max_seq_length = _MAX_SEQUENCE_LENGTH
    return model


_get_sentence_transformer = LazyModel(load_sentence_transformer)


def embed_texts(texts: Sequence[str]) -> np.ndarray:
    """Return the unit-length embeddings of `texts`, of shape [len(texts), EMBEDDING_DIM]."""
    encode = partial(_get_sentence_transformer().encode, show_progress_bar=False)
    batches = batched(texts, _BATCH_SIZE, strict=False)
    return np.concatenate([run_on_compute_thread(partial(encode, list(batch))) for batch in batches])


_batcher = DynamicBatcher[str, np.ndarray](lambda texts: list(embed_texts(texts)))


@lru_cache(maxsize=4096)
def embed_text(text: str) -> np.ndarray:
    """Return the embedding of `text`. Results are cached, and concurrent calls are batched."""
    _get_sentence_transformer()  # loads the model here, since the batch runs on the compute thread
    return _batcher(text)
