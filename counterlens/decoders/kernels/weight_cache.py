"""Quantized weights on disk. Processes memory-map them, instead of quantizing the model again."""

import hashlib
import logging
from contextlib import suppress

from safetensors import SafetensorError
from safetensors.torch import load_file, save

from counterlens.decoders.kernels.quantization import QuantizedWeight
from counterlens.runtime.caches import MIB, DiskCache

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1  # of `QuantizedWeight`'s layout, the quantization and the calibration text
_disk_cache = DiskCache("weights", 10 * 1024 * MIB)


def load_quantized_weight(name: str) -> QuantizedWeight | None:
    """Return the weight saved under `name`, or None if its file is missing or damaged."""
    path = _disk_cache.get(_get_key(name))
    if path is None:
        return None
    try:
        return QuantizedWeight(**load_file(path))
    except SafetensorError, OSError:
        logger.warning("Ignoring the damaged cache file %s", path)
        return None


def save_quantized_weight(name: str, weight: QuantizedWeight) -> None:
    """Save `weight` under `name`, which must identify the checkpoint and the layer."""
    with suppress(OSError):  # a full disk only slows the next start
        _disk_cache.put(_get_key(name), save(weight._asdict()))


def _get_key(name: str) -> str:
    return hashlib.sha256(f"{_FORMAT_VERSION} {name}".encode()).hexdigest()
