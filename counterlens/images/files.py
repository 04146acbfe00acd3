"""Reads image files from disk, within a size limit."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from counterlens.errors import InputError, format_error
from counterlens.runtime.caches import MIB

MAX_BYTES = 200 * MIB


@dataclass(frozen=True)
class FileHandle:
    """A version of the file at `path`, identified by its `digest` and by the `signature` of its status."""

    path: Path
    digest: str
    signature: tuple[int, ...]

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> FileHandle:
        """Hash the regular file at `path` without holding it in memory."""
        with _open_file(path) as stream:
            signature = _get_signature(stream)
            return cls(Path(path).absolute(), hashlib.file_digest(stream, "sha256").hexdigest(), signature)

    def open_stream(self) -> IO[bytes]:
        """Open the file. Raise `InputError` if it has changed, since caches would take it for the old version."""
        try:
            stream = self.path.open("rb")
        except OSError as error:
            raise InputError(f"{error.strerror}; it was removed while in use") from error
        if _get_signature(stream) != self.signature:
            stream.close()
            raise InputError("the file changed while it was in use; ask again")
        return stream


def read_image_file(path: str | os.PathLike[str]) -> bytes:
    """Return the content of the file or pipe at `path`."""
    with _open_file(path) as stream:
        data = stream.read((os.fstat(stream.fileno()).st_size or MAX_BYTES) + 1)  # a pipe reports size 0
    check_file_size(len(data), str(path))
    return data


def check_file_size(file_size: int, name: str) -> None:
    """Raise `InputError` if `file_size`, of the image `name`, exceeds `MAX_BYTES`."""
    if file_size > MAX_BYTES:
        raise InputError(f"{name}: over the limit of {MAX_BYTES // MIB} MB; save a smaller copy")


@contextmanager
def _open_file(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    try:
        with Path(path).open("rb") as stream:
            check_file_size(os.fstat(stream.fileno()).st_size, str(path))
            yield stream
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{format_error(error)[:300]}; give the path of an image file") from error


def _get_signature(stream: IO[bytes]) -> tuple[int, ...]:
    status = os.fstat(stream.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns
