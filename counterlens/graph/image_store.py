"""Resolves the image references in the graph's state.

A path is its own reference. Any other image gets the reference `sha256:<digest>` and stays in memory for its run. A
checkpointed thread saves such an image once, without its metadata, in a checkpoint namespace of its own. The image
thus lives where the thread lives, and is deleted with it.
"""

import asyncio
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint

from counterlens.errors import InputError, SetupError
from counterlens.images.loading import ImageInput, ImageSource
from counterlens.images.metadata import strip_metadata
from counterlens.images.sources import ImageResolver, decode_data_url

IMAGE_STORE_CONFIG_KEY = "__counterlens_image_store"
FORMAT_VERSION = 1
_REFERENCE_PATTERN = re.compile(r"sha256:(?P<digest>[0-9a-f]{64})(?:#page=(?P<page_number>\d{1,6}))?")


@dataclass(frozen=True)
class ThreadImageStorage:
    """Saves image files in the checkpointer of a thread.

    Attributes:
        checkpointer: The thread's checkpointer.
        thread_id: The thread.
        event_loop: The loop of an async run, on which the checkpointer's async methods are called. The methods of this
            class block, so they must be called from another thread.
    """

    checkpointer: BaseCheckpointSaver
    thread_id: str
    event_loop: asyncio.AbstractEventLoop | None = None

    def load_file(self, digest: str) -> bytes | None:
        """Return the file that was saved under `digest`, or None."""
        checkpoint_tuple = self._call_checkpointer("get_tuple", self._create_config(digest))
        if checkpoint_tuple is None:
            return None
        file = checkpoint_tuple.checkpoint["channel_values"]["image_file"]
        if file["format"] > FORMAT_VERSION:
            raise SetupError(f"the thread's image has format {file['format']}; upgrade counterlens to read it")
        return file["data"]

    def save_file(self, digest: str, data: bytes) -> None:
        """Save the file `data` under `digest`."""
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = {"image_file": {"format": FORMAT_VERSION, "data": data}}
        checkpoint["channel_versions"] = {"image_file": self.checkpointer.get_next_version(None, None)}
        metadata = {"source": "input", "step": -1, "parents": {}}
        config = self._create_config(digest)
        self._call_checkpointer("put", config, checkpoint, metadata, checkpoint["channel_versions"])

    def _create_config(self, digest: str) -> RunnableConfig:
        return {"configurable": {"thread_id": self.thread_id, "checkpoint_ns": f"counterlens-image:{digest}"}}

    def _call_checkpointer(self, method_name: str, *args: Any) -> Any:
        if self.event_loop is None:
            return getattr(self.checkpointer, method_name)(*args)
        coroutine = getattr(self.checkpointer, f"a{method_name}")(*args)
        return asyncio.run_coroutine_threadsafe(coroutine, self.event_loop).result()


class ImageStore:
    """The images of one run. Each is read and hashed once.

    Args:
        storage: Where the run's thread keeps its images, if the run is checkpointed.
        resolver: Restricts the paths and URLs that are read. None reads any path, and no URL.
    """

    def __init__(self, storage: ThreadImageStorage | None = None, resolver: ImageResolver | None = None) -> None:
        self._storage = storage
        self._resolver = resolver
        self._images: dict[str, ImageInput] = {}
        self._added_references: set[str] = set()

    def add_image(self, source: ImageSource) -> str:
        """Check the header of `source`, and return its reference."""
        image = self.load_image(source)
        image.validate()
        if isinstance(source, str | os.PathLike) and self._is_persistent_reference(os.fspath(source)):
            reference = os.fspath(source)
        else:
            reference = f"sha256:{image.file_digest}"
            if image.page_index is not None:
                reference += f"#page={image.page_index + 1}"
            self._added_references.add(reference)
        self._images[reference] = image
        return reference

    def load_image(self, source: ImageSource) -> ImageInput:
        """Return the image for `source`, which is a reference or any image source."""
        if not isinstance(source, str | os.PathLike):
            return ImageInput.read(source)
        reference = os.fspath(source)
        if reference in self._images:
            return self._images[reference]
        if reference[:5].lower() == "data:":
            return ImageInput.read(decode_data_url(reference))
        self._images[reference] = self._resolve_reference(reference)
        return self._images[reference]

    def save_added_images(self) -> None:
        """Save the added images that later turns could not read again, if the run is checkpointed."""
        if self._storage is None:
            return
        for reference in self._added_references:
            image = self._images[reference]
            if self._storage.load_file(image.file_digest) is None:
                self._storage.save_file(image.file_digest, strip_metadata(image))

    def close(self) -> None:
        """Release the images. Tracers and exceptions may keep the run's config, and so this store, alive."""
        self._images.clear()
        self._added_references.clear()

    def _is_persistent_reference(self, reference: str) -> bool:
        if _REFERENCE_PATTERN.fullmatch(reference):
            return True
        return self._resolver is None and os.path.isfile(reference)  # noqa: PTH113

    def _resolve_reference(self, reference: str) -> ImageInput:
        if match := _REFERENCE_PATTERN.fullmatch(reference):
            data = self._storage.load_file(match["digest"]) if self._storage else None
            if data is None:
                raise InputError(f"{reference}: this image belongs to another run or thread; send the image itself")
            image = ImageInput(data, file_digest=match["digest"])
            return image.get_page(int(match["page_number"]) - 1) if match["page_number"] else image
        if self._resolver:
            return ImageInput.read(self._resolver.read(reference))
        if reference.lower().startswith(("http://", "https://")):
            raise InputError("an image URL is not fetched here; download it, and give its path or its bytes")
        return ImageInput.open(reference)


def get_image_store() -> ImageStore:
    """Return the store of the run that the calling node belongs to. Outside a run, return an empty one."""
    config = var_child_runnable_config.get() or {}
    return config.get("configurable", {}).get(IMAGE_STORE_CONFIG_KEY) or ImageStore()


def load_images(sources: Iterable[ImageSource]) -> list[ImageInput]:
    """Return one undecoded image for each page of `sources`, which are references or any image sources."""
    store = get_image_store()
    return [page for source in sources for page in store.load_image(source).split_pages()]
