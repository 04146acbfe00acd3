"""Identifies the installed code, which can change between two runs of one version number."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SUFFIXES = {".py", ".toml", ".json", ".safetensors"}


@cache
def compute_package_digest() -> str:
    """Return a digest of the package's code, prompts, fitted constants and weights. The apps decide no answer."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*")):
        if path.suffix in _SUFFIXES and not path.is_relative_to(_PACKAGE_DIRECTORY / "apps"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
