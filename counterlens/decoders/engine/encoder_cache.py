"""Image features, computed once and cached by the image's content."""

import hashlib
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from threadpoolctl import ThreadpoolController
from torch import Tensor

from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.kernels.allocator import trim_heap
from counterlens.decoders.models.adapter import EncodedImage, ModelAdapter
from counterlens.errors import DecodingError
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB, DiskCache, MemoryCache
from counterlens.runtime.compute_thread import DynamicBatcher

logger = logging.getLogger(__name__)

_IMAGES_PER_HEAP_TRIM = 16
_disk_cache = DiskCache("features", 1024 * MIB)


class EncoderCache:
    """Decodes and preprocesses images on the calling threads, and encodes them in batches on the compute thread.

    Args:
        adapter: The model.
        fingerprint: Identifies the weights and kernels, in the keys of features on disk.
        config: Limits the cache and the number of images in flight.
    """

    def __init__(self, adapter: ModelAdapter, fingerprint: str, config: EngineConfig) -> None:
        self.adapter = adapter
        self.num_encoded_images = 0
        self.memory_cache: MemoryCache[EncodedImage] = MemoryCache(config.encoder_cache_bytes)
        self._fingerprint = fingerprint
        self._encode_in_batch = DynamicBatcher(self._encode_batch)
        self._in_flight_limit = threading.Semaphore(config.max_num_encoder_images)
        self._key_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._thread_pools = ThreadpoolController().select(user_api="openmp")

    def get_key(self, image: ImageInput) -> str:
        """Return a string that identifies the features of `image`."""
        return hashlib.sha256(f"{self._fingerprint} {self._get_edge(image)} {image.digest}".encode()).hexdigest()

    def get_image(self, image: ImageInput) -> EncodedImage:
        """Return the features of `image`. It may wait for the compute thread, so that thread must not call it."""
        key = self.get_key(image)
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:  # concurrent requests for one image wait for the first
            encoded_image = self.memory_cache.get(key)
            if encoded_image is None:
                encoded_image = self._load_or_encode(image, key)
                self.memory_cache.put(key, encoded_image, encoded_image.nbytes)
        return encoded_image

    def compute_placeholder(self, image: ImageInput) -> str:
        """Return the `placeholder` of `image`, without running the vision encoder."""
        with self._limit_preprocessing():
            return self.adapter.get_placeholder(self.adapter.preprocess(image.decode(), self._get_edge(image)))

    @contextmanager
    def _limit_preprocessing(self) -> Iterator[None]:
        torch.get_num_threads()  # torch sets a thread's OpenMP count at its first call, which would undo the limit
        # More OpenMP workers than cores would slow the compute thread.
        with self._in_flight_limit, self._thread_pools.limit(limits=1):
            yield

    def _get_edge(self, image: ImageInput) -> int:
        return image.edge or self.adapter.default_image_edge

    def _load_or_encode(self, image: ImageInput, key: str) -> EncodedImage:
        with self._limit_preprocessing():
            if image.persist_features and (encoded_image := self._load_from_disk(key)):
                logger.debug("Loaded the features of %s from disk", image.name)
                return encoded_image
            image_inputs = self.adapter.preprocess(image.decode(), self._get_edge(image))
            tensors = self._encode_in_batch(image_inputs)
        if isinstance(tensors, Exception):
            raise tensors
        encoded_image = EncodedImage(self.adapter.get_placeholder(image_inputs), tensors)
        if image.persist_features:
            with suppress(OSError):  # a full disk only means that the image is encoded again
                _disk_cache.put(key, save(tensors, {"placeholder": encoded_image.placeholder}))
        return encoded_image

    @torch.inference_mode()
    def _encode_batch(self, batch: list[Any]) -> list[dict[str, Tensor] | Exception]:
        """Return each image's tensors or error. A batch that fails is retried in halves."""
        try:
            results = self.adapter.encode_batch(batch)
        except Exception as error:
            if len(batch) == 1:
                is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
                message = "out of memory for even one image; use a smaller image edge or a smaller model"
                return [DecodingError(message) if is_out_of_memory else error]
            logger.warning("Encoding %d images failed with %r; halving the batch size", len(batch), error)
        else:
            self.num_encoded_images += len(batch)
            if self.adapter.model.device.type == "cpu" and self.num_encoded_images % _IMAGES_PER_HEAP_TRIM < len(batch):
                trim_heap()
            return [*results]
        return self._encode_batch(batch[: len(batch) // 2]) + self._encode_batch(batch[len(batch) // 2 :])

    def _load_from_disk(self, key: str) -> EncodedImage | None:
        if path := _disk_cache.get(key):
            with suppress(SafetensorError, OSError), safe_open(path, "pt", str(self.adapter.model.device)) as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                return EncodedImage(file.metadata()["placeholder"], tensors)
        return None
