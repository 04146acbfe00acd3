"""A FAISS index over a store's strings. Their embeddings are cached in the store, and recomputed if lost."""

import logging
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from counterlens.retrieval.embeddings import EMBEDDING_DIM, embed_text, embed_texts

logger = logging.getLogger(__name__)

INDEX_FILENAME = "index.sqlite"
_BYTES_PER_VECTOR = 4 * EMBEDDING_DIM


class TextIndex:
    """Exact cosine search over `texts`, whose embeddings are cached in `directory`."""

    def __init__(self, directory: Path, texts: Sequence[str]) -> None:
        embeddings = get_embeddings(texts, directory)
        self._index = _create_flat_index(embeddings)
        self.nbytes = embeddings.nbytes

    def search(self, text: str, count: int) -> list[tuple[int, float]]:
        """Return the index and cosine similarity of the `count` texts most similar to `text`, best first."""
        similarities, indices = self._index.search(embed_text(text)[None], count)
        hits = zip(indices[0].tolist(), similarities[0].tolist(), strict=True)
        return [(index, similarity) for index, similarity in hits if index >= 0]  # FAISS pads with -1


class _NumpyFlatIndex:
    """The search of `faiss.IndexFlatIP` over `embeddings`, in NumPy."""

    def __init__(self, embeddings: np.ndarray) -> None:
        self._embeddings = embeddings

    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        similarities = queries @ self._embeddings.T
        indices = np.argsort(-similarities, kind="stable")[:, :count]
        return np.take_along_axis(similarities, indices, 1), indices


def _create_flat_index(embeddings: np.ndarray) -> Any:
    if sys.platform == "darwin":  # there faiss and torch each bundle libomp, and loading both crashes the process
        return _NumpyFlatIndex(embeddings)
    import faiss

    index = faiss.IndexFlatIP(EMBEDDING_DIM)
    index.add(embeddings)
    return index


def get_embeddings(texts: Sequence[str], directory: Path) -> np.ndarray:
    """Return the embeddings of `texts`, computing those that the cache in `directory` lacks."""
    path = directory / INDEX_FILENAME
    vectors = _read_cached_vectors(path, texts)
    missing_texts = [text for text in dict.fromkeys(texts) if text not in vectors]
    logger.debug("Embedding cache %s: %d hits, %d misses", path, len(vectors), len(missing_texts))
    if missing_texts:
        embeddings = embed_texts(missing_texts)
        new_vectors = {text: vector.tobytes() for text, vector in zip(missing_texts, embeddings, strict=True)}
        _write_cached_vectors(path, new_vectors)
        vectors |= new_vectors
    return np.frombuffer(b"".join(vectors[text] for text in texts), dtype=np.float32).reshape(-1, EMBEDDING_DIM)


def _read_cached_vectors(path: Path, texts: Sequence[str]) -> dict[str, bytes]:
    if path.is_symlink():
        return {}
    query = f"SELECT text, vector FROM vectors WHERE text = ? AND length(vector) = {_BYTES_PER_VECTOR}"
    try:
        with closing(_open_database(path)) as connection:
            connection.execute("BEGIN")
            return dict(row for text in texts for row in connection.execute(query, (text,)))
    except sqlite3.OperationalError:  # locked or read-only
        return {}
    except sqlite3.DatabaseError:
        logger.info("Embedding cache %s is corrupt and will be rebuilt", path)
        with suppress(OSError):
            path.unlink()
        return {}


def _write_cached_vectors(path: Path, vectors: dict[str, bytes]) -> None:
    if path.is_symlink():
        return
    with suppress(sqlite3.Error), closing(_open_database(path)) as connection, connection:  # it may be read-only
        connection.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", vectors.items())


def _open_database(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path)
    connection.execute("CREATE TABLE IF NOT EXISTS vectors (text TEXT PRIMARY KEY, vector BLOB)")
    return connection
