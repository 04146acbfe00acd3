"""The pair store: a directory with pairs in SQLite, and content-addressed images."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from counterlens.errors import InputError, SetupError, format_error
from counterlens.images.loading import ImageInput
from counterlens.programs.pairs import Pair
from counterlens.programs.schema import Program, get_arguments, get_entity_names, get_function_names
from counterlens.runtime.files import write_atomically

FORMAT_VERSION = 1
DATABASE = "pairs.sqlite"
_PAGE_SIZE = 1000
# The table `kinds` lists the distinct function sequences and parameter strings of the training split.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS pairs (
    id TEXT NOT NULL UNIQUE, split TEXT, functions TEXT, parameters TEXT, entities TEXT, body TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS examples ON pairs (functions, parameters) WHERE split = 'train';
CREATE TABLE IF NOT EXISTS kinds (functions TEXT, parameters TEXT, PRIMARY KEY (functions, parameters)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS splits (image TEXT PRIMARY KEY, split TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS finished (job TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS recipes (source TEXT PRIMARY KEY, recipe TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class _PairRow(NamedTuple):
    id: str
    split: str
    functions: str
    parameters: str
    entities: str
    body: str


def get_parameter_string(program: Program) -> str:
    """Return the arguments of `program` other than entity names and roles: "color", "wearing name"."""
    return " ".join(get_arguments(program, "value", "relation", "attribute", "comparative", "comparison"))


class PairStore:
    """A thread-safe, append-only collection of pairs. Only the training split is used for examples.

    Args:
        directory: The store's directory.
        create: Create the store if `directory` is missing or empty.
    """

    def __init__(self, directory: Path, *, create: bool = False) -> None:
        self.directory = directory
        self._lock = threading.RLock()
        database_path = directory / DATABASE
        if create and not database_path.exists():
            if directory.exists() and (directory.is_file() or any(directory.iterdir())):
                raise SetupError(f"{directory}: exists and is not a store; choose a new or empty directory")
            directory.mkdir(parents=True, exist_ok=True)
        elif not database_path.is_file() or database_path.is_symlink():
            raise SetupError(f"{directory}: not a pair store; make one with `counterlens pairs build`")
        with self._access_database():
            self._connection = sqlite3.connect(database_path, timeout=60, check_same_thread=False)
            self._connection.execute("PRAGMA trusted_schema = OFF")
            if create and not self._fetch_rows("SELECT 1 FROM sqlite_master"):
                self._connection.executescript(_SCHEMA)
        version = self._fetch_rows("PRAGMA user_version")[0][0]
        if version != FORMAT_VERSION:
            advice = "upgrade counterlens" if version > FORMAT_VERSION else "run its build again"
            raise SetupError(
                f"{directory}: the store has format {version}, and this version reads {FORMAT_VERSION}; {advice}"
            )

    def add(self, pairs: Iterable[Pair], images: Iterable[ImageInput] = (), job: str | None = None) -> list[Pair]:
        """Write `images`, then add `pairs` in one transaction, which also marks `job` as finished.

        A pair joins the split that its images are already in.

        Returns:
            The pairs that were rejected because their images are in different splits.
        """
        for image in images:
            path = self.get_image_path(image.digest)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, image.data)
        rows = []
        rejected_pairs = []
        with self._access_database(), self._connection:
            for pair in pairs:
                assigned_pair = self._resolve_split(pair)
                if assigned_pair:
                    rows.append(_serialize_pair(assigned_pair))
                else:
                    rejected_pairs.append(pair)
            self._connection.executemany("INSERT OR IGNORE INTO pairs VALUES (?, ?, ?, ?, ?, ?)", rows)
            group_keys = {(row.functions, row.parameters) for row in rows if row.split == "train"}
            self._connection.executemany("INSERT OR IGNORE INTO kinds VALUES (?, ?)", group_keys)
            if job:
                self._connection.execute("INSERT OR IGNORE INTO finished VALUES (?)", (job,))
        return rejected_pairs

    def _resolve_split(self, pair: Pair) -> Pair | None:
        """Return `pair` in the split of its images and record that split, or None if they are in several."""
        query = "SELECT split FROM splits WHERE image = ?"
        splits = {row[0] for digest in pair.images for row in self._connection.execute(query, (digest,))}
        if len(splits) > 1:
            return None
        split = splits.pop() if splits else pair.split
        assignments = [(digest, split) for digest in pair.images]
        self._connection.executemany("INSERT OR IGNORE INTO splits VALUES (?, ?)", assignments)
        return pair if split == pair.split else pair.model_copy(update={"split": split})

    def get_finished_jobs(self) -> set[str]:
        """Return the `job` values that `add` has committed."""
        return {job for (job,) in self._fetch_rows("SELECT job FROM finished")}

    def get_recipe(self, source: str) -> str | None:
        """Return the build options that were saved for `source`, or None."""
        rows = self._fetch_rows("SELECT recipe FROM recipes WHERE source = ?", source)
        return rows[0][0] if rows else None

    def save_recipe(self, source: str, recipe: str) -> None:
        """Save `recipe` as the build options of `source`, unless it already has some."""
        with self._access_database(), self._connection:
            self._connection.execute("INSERT OR IGNORE INTO recipes VALUES (?, ?)", (source, recipe))

    def __len__(self) -> int:
        return self._fetch_rows("SELECT coalesce(max(rowid), 0) FROM pairs")[0][0]  # rows are never deleted

    def __iter__(self) -> Iterator[Pair]:
        for start in range(0, len(self), _PAGE_SIZE):
            rows = self._fetch_rows("SELECT body FROM pairs WHERE rowid > ? ORDER BY rowid LIMIT ?", start, _PAGE_SIZE)
            yield from (self._parse_pair(body) for (body,) in rows)

    def get_pair_at(self, index: int) -> Pair:
        """Return the pair at the zero-based `index`, in insertion order."""
        return self._parse_pair(self._fetch_rows("SELECT body FROM pairs WHERE rowid = ?", index + 1)[0][0])

    def __contains__(self, pair_id: str) -> bool:
        return bool(self._fetch_rows("SELECT 1 FROM pairs WHERE id = ?", pair_id))

    def __getitem__(self, pair_id: str) -> Pair:
        rows = self._fetch_rows("SELECT body FROM pairs WHERE id = ?", pair_id)
        if not rows:
            raise SetupError(f"{self.directory}: holds no pair {pair_id}")
        return self._parse_pair(rows[0][0])

    def list_function_sequences(self) -> list[str]:
        """Return the distinct space-separated function sequences of the training split."""
        return [functions for (functions,) in self._fetch_rows("SELECT DISTINCT functions FROM kinds")]

    def list_parameter_strings(self, functions: str) -> list[str]:
        """Return the distinct parameter strings of the training pairs whose function sequence is `functions`."""
        return [text for (text,) in self._fetch_rows("SELECT parameters FROM kinds WHERE functions = ?", functions)]

    def iterate_examples(self, functions: str, parameters: str) -> Iterator[tuple[str, list[str]]]:
        """Lazily yield the id and entity names of each training pair that has `functions` and `parameters`."""
        query = """SELECT rowid, id, entities FROM pairs
            WHERE split = 'train' AND functions = ? AND parameters = ? AND rowid > ? ORDER BY rowid LIMIT 16"""
        last_row_id = 0
        while rows := self._fetch_rows(query, functions, parameters, last_row_id):
            last_row_id = rows[-1][0]
            yield from ((pair_id, entities.splitlines()) for _, pair_id, entities in rows)

    def get_image_path(self, digest: str) -> Path:
        """Return the path of the image `digest`. A store may be untrusted, so symbolic links are rejected."""
        path = self.directory / "images" / digest[:2] / digest
        for component in (path, *path.parents[:2]):
            if component.is_symlink():
                raise SetupError(f"{component}: a store may hold no links; replace it with a copy of its target")
        return path

    def load_image(self, digest: str) -> ImageInput:
        """Read the image `digest`, and verify its content against the digest."""
        try:
            image = ImageInput.read(self.get_image_path(digest))
        except InputError as error:
            raise SetupError(f"{self.directory}: image {digest[:12]} is missing; copy the store again") from error
        if image.digest != digest:
            raise SetupError(f"{self.directory}: image {digest[:12]} is damaged; copy the store again")
        return image

    def _fetch_rows(self, query: str, *parameters: Any) -> Sequence[Any]:
        with self._access_database():
            return self._connection.execute(query, parameters).fetchall()

    def _parse_pair(self, body: str) -> Pair:
        with self._access_database():
            return Pair.model_validate_json(body)

    @contextmanager
    def _access_database(self) -> Iterator[None]:
        """Hold the lock, and convert database and validation errors to `SetupError`."""
        try:
            with self._lock:
                yield
        except (sqlite3.Error, ValidationError) as error:
            raise SetupError(f"{self.directory}: the store cannot be used ({format_error(error)})") from error


def _serialize_pair(pair: Pair) -> _PairRow:
    program = pair.original.program
    entity_names = dict.fromkeys(name for side in pair.sides.values() for name in get_entity_names(side.program))
    return _PairRow(
        id=pair.id,
        split=pair.split,
        functions=" ".join(get_function_names(program)),
        parameters=get_parameter_string(program),
        entities="\n".join(entity_names),
        body=pair.model_dump_json(exclude_defaults=True),
    )
