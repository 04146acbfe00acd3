"""Images that a table holds in its cells. They wait on disk, so that a table can be larger than memory."""

import hashlib
import tempfile
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from counterlens.runtime.caches import get_cache_directory


@dataclass(frozen=True)
class EmbeddedImage:
    """A reference to `size` bytes in `spool`. `name` is the file name that the table gives, if any."""

    digest: str
    size: int
    name: str = field(compare=False)
    spool: ImageSpool = field(compare=False, repr=False)

    def read(self) -> bytes:
        """Return the image file's bytes."""
        return self.spool.read(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the bytes, because a Ray worker cannot read this process's spool."""
        return _restore_image, (self.read(), self.name)


TableImage = str | Path | EmbeddedImage


class ImageSpool:
    """Keeps each distinct image once, in an anonymous temporary file, which does not outlive the process."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, data: bytes, name: str = "") -> EmbeddedImage:
        """Store `data`, and return a reference to it that is called `name`."""
        digest = hashlib.sha256(data).hexdigest()
        with self._lock:
            if digest not in self._offsets:
                self._offsets[digest] = self._file.seek(0, 2)
                self._file.write(data)
        return EmbeddedImage(digest, len(data), name, self)

    def read(self, image: EmbeddedImage) -> bytes:
        """Return the bytes of `image`."""
        with self._lock:
            self._file.seek(self._offsets[image.digest])
            return self._file.read(image.size)

    @cached_property
    def _file(self) -> IO[bytes]:
        directory = get_cache_directory()  # the system's temporary directory may be in memory
        directory.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 - it closes with the spool
        weakref.finalize(self, file.close)
        return file


def load_table_images(images: Iterable[TableImage]) -> list[str | Path | bytes]:
    """Return `images` as the graph takes them: a path stays a path, and an embedded image is read."""
    return [image.read() if isinstance(image, EmbeddedImage) else image for image in images]


def get_image_name(image: TableImage) -> str:
    """Return the path of `image`. An embedded image has the name that its table gives, or else its digest."""
    return (image.name or image.digest[:16]) if isinstance(image, EmbeddedImage) else str(image)


_worker_spool = ImageSpool()


def _restore_image(data: bytes, name: str) -> EmbeddedImage:
    return _worker_spool.add(data, name)
