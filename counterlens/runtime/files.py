"""Reading and writing whole files."""

import os
import stat
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, TextIO

from counterlens.errors import InputError, format_error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` as UTF-8, with or without a byte order mark. A read error is raised as `InputError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(format_error(error)) from error


def read_text(path: Path) -> str:
    """Return the text of `path`, as `open_text` reads it."""
    with open_text(path) as file:
        return file.read()


def read_package_text(package: str, name: str) -> str:
    """Read the resource `name` of `package`."""
    return files(package).joinpath(name).read_text(encoding="utf-8")


def read_package_toml(package: str, name: str) -> dict[str, Any]:
    """Parse the TOML resource `name` of `package`."""
    return tomllib.loads(read_package_text(package, name))


def check_overwrite(path: Path, overwrite: bool) -> None:
    """Raise `InputError` if `path` exists and `overwrite` is false."""
    if path.exists() and not overwrite:
        raise InputError(f"{path}: exists; choose another name, or use --overwrite")


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to `path`, so that a reader never sees a partial file.

    An existing file keeps its mode, its owner and its links. A device, a pipe or a file with hard links is written in
    place, because a rename would replace it.
    """
    with _attach_path_to_errors(path):
        status = path.stat() if path.exists() else None
        if status and (status.st_nlink > 1 or not stat.S_ISREG(status.st_mode)):
            path.write_bytes(data)
            return
        target = path.resolve()
        temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex}.part")
        try:
            temporary_path.touch(0o600 if status else 0o666, exist_ok=False)
            temporary_path.write_bytes(data)
            if status:
                with suppress(OSError, AttributeError):  # it needs privileges, and Windows has no chown
                    os.chown(temporary_path, status.st_uid, status.st_gid)
                temporary_path.chmod(stat.S_IMODE(status.st_mode))
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def append_bytes(path: Path, data: bytes) -> None:
    """Append `data` to `path`."""
    with _attach_path_to_errors(path), path.open("ab") as file:
        file.write(data)


@contextmanager
def _attach_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the file name of an `OSError`, which otherwise has none (ENOSPC) or a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
