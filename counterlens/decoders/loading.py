"""Loads a model into an engine, with the kernels that suit the hardware."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.quantizers import AutoHfQuantizer

from counterlens.decoders.engine.engine import Engine, create_paged_engine
from counterlens.decoders.general.core import GeneralEngineCore
from counterlens.decoders.general.input_processor import GeneralInputProcessor
from counterlens.decoders.kernels.cpu import apply_cpu_kernels, sync_thread_counts
from counterlens.decoders.kernels.cuda import apply_cuda_kernels
from counterlens.decoders.model_cache import ModelCache
from counterlens.decoders.models.loaded_model import LoadedModel
from counterlens.decoders.models.registry import find_adapter_class
from counterlens.decoders.prompting.context_window import get_config_context_length
from counterlens.errors import SetupError
from counterlens.runtime.compute_thread import run_on_compute_thread
from counterlens.runtime.devices import (
    ALL_GPUS,
    get_device_map_options,
    resolve_model_name,
    select_device,
    select_dtype,
)
from counterlens.runtime.executors import run_on_temporary_thread
from counterlens.runtime.hub import get_model_file, import_offline, load_pretrained, load_pretrained_model

_engine_cache: ModelCache[Engine] = ModelCache()


class _LoadOptions(NamedTuple):
    name: str
    is_exact: bool
    device: str
    use_cuda_graphs: bool
    use_general_core: bool


def load_engine(
    model: str | None = None,
    precision: str = "fast",
    device: str = "auto",
    compiled: bool = False,
    backend: str = "auto",
) -> Engine:
    """Return the engine for a model. Callers that pass equal arguments share one engine, and so one batch.

    Args:
        model: A Hugging Face name or a directory. None selects the default model for `device`.
        precision: "exact" for the unmodified fp32 model, or "fast".
        device: A torch device name, "auto" or "cuda:all".
        compiled: Whether to fuse layers and replay steps as CUDA graphs. It applies only on one CUDA GPU.
        backend: "general" for the model's own forward pass, or "auto" for the paged core if it has an adapter.
    """
    if device != ALL_GPUS:
        device = str(select_device(device))
    options = _LoadOptions(
        name=resolve_model_name(model, device, precision),
        is_exact=precision == "exact",
        device=device,
        use_cuda_graphs=compiled and device.startswith("cuda") and device != ALL_GPUS,
        use_general_core=backend == "general",
    )
    return _engine_cache.get_or_load(options, lambda: run_on_temporary_thread(lambda: _create_engine(options)))


def release_engine(engine: Engine) -> None:
    """Let `engine` be freed as soon as no caller references it."""
    _engine_cache.release(engine)


@lru_cache(maxsize=8)
def load_model_config(name: str) -> Any:
    """Return the configuration of model `name` without reading its weights. It must be an image-text-to-text model."""
    config = load_pretrained(AutoConfig.from_pretrained, name)
    if config.model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise SetupError(
            f"model {name}: its type, {config.model_type}, is not an image-text-to-text model of transformers; "
            "use a vision-language model"
        )
    return config


def get_context_length(name: str) -> int:
    """Return the maximum number of prompt and output tokens of model `name`, without reading its weights."""
    return get_config_context_length(load_model_config(name))


def _create_engine(options: _LoadOptions) -> Engine:
    name = options.name
    config = load_model_config(name)
    adapter_class = None if options.use_general_core else find_adapter_class(config)
    processor = _load_processor(name)
    dtype = select_dtype(select_device(options.device), options.is_exact)
    quantization_method = _configure_quantization(name, config)
    kernel = quantization_method or "torch"
    use_cpu_kernels = adapter_class and options.device == "cpu" and not options.is_exact and not quantization_method
    load_options = {"dtype": "auto"} if use_cpu_kernels else {"dtype": dtype, **get_device_map_options(options.device)}
    model = _load_weights(name, config, load_options)
    if adapter_class is None:
        loaded_model = LoadedModel(model, processor)
        return Engine(name, loaded_model, kernel, GeneralInputProcessor(loaded_model), GeneralEngineCore(model))
    sync_thread_counts()
    run_on_compute_thread(sync_thread_counts)  # Numba's count is per thread
    checkpoint_fingerprint = f"{name} {_get_weights_revision(name)}"
    if use_cpu_kernels:
        kernel = apply_cpu_kernels(model, processor.tokenizer, checkpoint_fingerprint)
    elif options.use_cuda_graphs and not (options.is_exact or quantization_method):
        kernel = apply_cuda_kernels(model)
    fingerprint = f"{checkpoint_fingerprint} {kernel} {dtype}"
    return create_paged_engine(name, adapter_class(model, processor), kernel, fingerprint, options.use_cuda_graphs)


def _load_processor(name: str) -> Any:
    processor = load_pretrained(AutoProcessor.from_pretrained, name)
    if not hasattr(processor, "image_processor"):
        raise SetupError(f"model {name}: it has no image processor; use a vision-language model")
    if not hasattr(getattr(processor, "tokenizer", None), "backend_tokenizer"):
        raise SetupError(f"model {name}: it has no tokenizer.json; save its tokenizer with transformers")
    return processor


def _load_weights(name: str, config: Any, load_options: dict[str, Any]) -> Any:
    try:
        model = load_pretrained_model(AutoModelForImageTextToText, name, config=config, **load_options)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise SetupError(
            f"model {name}: out of memory while loading it as {load_options['dtype']}; "
            "use a smaller or quantized model, or precision fast"
        ) from error
    if not model.can_generate():
        raise SetupError(f"model {name}: {type(model).__name__} does not generate text; use a vision-language model")
    return model.requires_grad_(False)


def _configure_quantization(name: str, config: Any) -> str | None:
    """Prepare `config` for a 4- or 8-bit checkpoint, and return its quantization method, or None if it has none."""
    quantization_config = getattr(config, "quantization_config", None)
    if not quantization_config:
        return None
    method = quantization_config.get("quant_method", "bitsandbytes")
    if not AutoHfQuantizer.supports_quant_method(quantization_config):  # transformers would ignore it silently
        raise SetupError(f"model {name}: quantised by {method}, which is not supported; use the plain one")
    if method == "bitsandbytes":
        import_offline("bitsandbytes", "quantised")
        # Above 0, outlier channels are selected over the whole batch, so a result would depend on other requests.
        quantization_config["llm_int8_threshold"] = 0.0
    return method


def _get_weights_revision(name: str) -> str:
    """Return a string that changes with the weight files, which invalidates what is cached on disk."""
    weight_paths = get_model_file(name, "config.json").parent.glob("*.safetensors")
    return str(sorted((str(path.resolve()), path.stat().st_mtime_ns) for path in weight_paths))
