"""Loads pretrained models by Hugging Face name or local directory. Downloads run in parallel, and block nothing."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError

from counterlens.errors import SetupError, format_error, import_extra
from counterlens.runtime.overrides import AttributeOverride

logger = logging.getLogger(__name__)

_telemetry_disabled = AttributeOverride(constants, "HF_HUB_DISABLE_TELEMETRY", True)
_hub_offline = AttributeOverride(constants, "HF_HUB_OFFLINE", True)


def load_pretrained(from_pretrained: Callable[..., Any], name: str, **options: Any) -> Any:
    """Call `from_pretrained` on the model `name` with `options`. Only downloads show a progress bar."""
    from counterlens.runtime.load_guard import guard_model_load  # imports transformers, which takes seconds

    def load_component(**hub_options: bool) -> Any:
        with guard_model_load():
            component = from_pretrained(name, trust_remote_code=False, **hub_options, **options)
        _check_tokenizer_files(component)
        return component

    return _load_from_cache_or_download(load_component, name)


def load_pretrained_model(model_class: Any, name: str, **options: Any) -> Any:
    """Load the model `name` as `model_class`, with `options`, from safetensors: no pickles or downloaded kernels."""
    return load_pretrained(model_class.from_pretrained, name, use_safetensors=True, use_kernels=False, **options)


def get_model_file(name: str, filename: str) -> Path:
    """Return the local path of `filename` in the model `name`, and download it if necessary."""
    if Path(name).is_dir():
        return Path(name, filename)
    return Path(_load_from_cache_or_download(partial(hf_hub_download, name, filename), name))


def import_offline(module_name: str, extra: str) -> None:
    """Import `module_name`, from `extra`, with the Hub offline, because it would download code at import."""
    with _hub_offline.apply():
        import_extra(module_name, extra)


def _load_from_cache_or_download(load: Callable[..., Any], name: str) -> Any:
    """Use the network only if the local cache lacks the model. Telemetry is off, since it connects even then."""
    try:
        with _telemetry_disabled.apply():
            try:
                return load(local_files_only=True)
            except OSError:
                logger.info("Model %s is not in the local cache; downloading it", name)
                return load()
    except (OSError, ValueError, ImportError) as error:
        if _is_gated_error(error):
            raise SetupError(
                f"model {name}: it is gated; accept its license at https://huggingface.co/{name}, "
                "then run: hf auth login"
            ) from error
        cause = format_error(error).partition(". ")[0]
        raise SetupError(
            f"model {name}: cannot be loaded ({cause}); give a Hugging Face model name or a model folder"
        ) from error


def _is_gated_error(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, GatedRepoError) or _is_gated_error(error.__cause__))


def _check_tokenizer_files(component: Any) -> None:
    """Given a model's config and no tokenizer files, transformers silently creates an empty tokenizer."""
    tokenizer = getattr(component, "tokenizer", component)
    if hasattr(tokenizer, "get_added_vocab") and len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise OSError("its tokenizer files are missing")
