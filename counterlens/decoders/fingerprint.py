"""Identifies a checkpoint by the content of its weights, without loading them."""

import hashlib
import json
from pathlib import Path
from typing import BinaryIO

from counterlens.errors import SetupError, format_error
from counterlens.runtime.hub import get_model_file

_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_HEADER_LENGTH_BYTES = 8
_SAMPLE_BYTES = 1024
_SAMPLES_PER_TENSOR = 4


def get_model_fingerprint(name: str) -> str:
    """Return a hash of the name, data type, shape and evenly spaced samples of every tensor in a checkpoint.

    It is independent of the checkpoint's location and of how its tensors are divided among files.

    Args:
        name: A directory or a Hugging Face name. Weights that are not in the local cache are downloaded.
    """
    tensor_digests: dict[str, str] = {}
    try:
        for path in _find_weight_files(name):
            tensor_digests |= _hash_tensors(path)
    except (OSError, ValueError, KeyError) as error:
        raise SetupError(
            f"model {name}: its safetensors weights cannot be read ({format_error(error)}); copy the model again"
        ) from error
    return hashlib.sha256(json.dumps(tensor_digests, sort_keys=True).encode()).hexdigest()[:32]


def _find_weight_files(name: str) -> list[Path]:
    directory = get_model_file(name, "config.json").parent
    if (directory / _WEIGHTS_FILE).exists() or not (directory / _INDEX_FILE).exists():
        try:
            return [get_model_file(name, _WEIGHTS_FILE)]
        except SetupError:
            pass  # the repository is sharded, and its index is not downloaded yet
    weight_map = json.loads(get_model_file(name, _INDEX_FILE).read_bytes())["weight_map"]
    return [get_model_file(name, file_name) for file_name in set(weight_map.values())]


def _hash_tensors(path: Path) -> dict[str, str]:
    with path.open("rb", buffering=0) as file:
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        data_start = _HEADER_LENGTH_BYTES + header_length
        if data_start > path.stat().st_size:
            raise ValueError(f"{path.name} is not a safetensors file")
        header = json.loads(file.read(header_length))
        header.pop("__metadata__", None)
        digests = {}
        for tensor_name, entry in header.items():
            start, end = entry["data_offsets"]
            samples = _read_samples(file, data_start + start, end - start)
            digests[tensor_name] = f"{entry['dtype']} {entry['shape']} {hashlib.sha256(samples).hexdigest()}"
    return digests


def _read_samples(file: BinaryIO, offset: int, size: int) -> bytes:
    """Return evenly spaced samples, including the first and last bytes, of the `size` bytes at `offset`."""
    sample_size = min(size, _SAMPLE_BYTES)
    samples = b""
    for sample_index in range(_SAMPLES_PER_TENSOR):
        file.seek(offset + (size - sample_size) * sample_index // (_SAMPLES_PER_TENSOR - 1))
        samples += file.read(sample_size)
    return samples
