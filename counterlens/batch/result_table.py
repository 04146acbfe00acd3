"""A table that is rendered from an answers file, and is replaced only while it is as counterlens wrote it."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from counterlens.batch.answers_file import ResumeMode, Row, is_stamped
from counterlens.datasets.table_writer import encode_table
from counterlens.datasets.tables import read_json
from counterlens.errors import SetupError
from counterlens.runtime.files import write_atomically
from counterlens.runtime.jobs import JsonlWriter

FORMAT_VERSION = 1


class ResultTable:
    """The table at `path`, and the directory `path`.counterlens, which holds its answers file and its manifest."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve() if path.is_symlink() else path
        self.state_directory = path.with_name(f"{path.name}.counterlens")
        self.answers_path = self.state_directory / "answers.jsonl"
        self._manifest_path = self.state_directory / "manifest.json"

    def prepare(self, resume_mode: ResumeMode) -> None:
        """Create the state directory. Raise `SetupError` if `resume_mode` does not allow replacing the table."""
        is_answers_file = not self.state_directory.exists() and self._is_answers_file()
        if not is_answers_file and resume_mode is not ResumeMode.OVERWRITE:
            self.check_unmodified()
        self.state_directory.mkdir(mode=0o700, exist_ok=True)
        if is_answers_file:  # release 0.1.0 wrote JSON Lines under any name
            shutil.copy2(self.path, self.answers_path)
        self._write_manifest(self.read_manifest() | {"table_digests": [self._hash_table()]})

    def check_unmodified(self) -> None:
        """Raise `SetupError` if the table exists and has bytes that `write` did not give it."""
        known_digests = self.read_manifest().get("table_digests")
        if not self.path.exists() or self._hash_table() in (known_digests or []):
            return
        if known_digests is None:
            raise SetupError(f"{self.path}: exists and is not a results file; choose another, or use --overwrite")
        raise SetupError(f"{self.path}: was edited since counterlens wrote it; rename it, and the run writes it again")

    def read_manifest(self) -> dict[str, Any]:
        """Return the manifest, which is empty before the first run."""
        manifest = read_json(self._manifest_path) if self._manifest_path.exists() else {}
        if not isinstance(manifest, dict) or manifest.get("format", FORMAT_VERSION) != FORMAT_VERSION:
            raise SetupError(f"{self._manifest_path}: was written by a newer counterlens")
        return manifest

    def write(self, columns: Sequence[str], rows: Sequence[Row], metadata: dict[str, Any]) -> None:
        """Write the `columns` of `rows` in the format of the table's suffix, and keep `metadata` in the manifest."""
        self.check_unmodified()
        data = encode_table(self.path.suffix, columns, rows)
        # Both digests are recorded first, so that a crash between the two writes leaves a known table.
        self._write_manifest(metadata | {"table_digests": [self._hash_table(), hashlib.sha256(data).hexdigest()]})
        write_atomically(self.path, data)

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        write_atomically(self._manifest_path, json.dumps(manifest | {"format": FORMAT_VERSION}).encode())

    def _hash_table(self) -> str | None:
        return hashlib.sha256(self.path.read_bytes()).hexdigest() if self.path.exists() else None

    def _is_answers_file(self) -> bool:
        with suppress(SetupError):
            return any(map(is_stamped, JsonlWriter(self.path).read()))
        return False
