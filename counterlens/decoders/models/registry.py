"""The architectures that run on the paged core, by transformers' `model_type`."""

from typing import Any

from counterlens.decoders.models.adapter import ModelAdapter
from counterlens.decoders.models.gemma import Gemma3Adapter, Gemma4Adapter, Gemma4UnifiedAdapter
from counterlens.decoders.models.llava import LlavaNextAdapter
from counterlens.decoders.models.qwen import Qwen2VLAdapter, Qwen3VLAdapter
from counterlens.decoders.models.qwen_hybrid import Qwen4Adapter, Qwen35Adapter
from counterlens.decoders.models.smolvlm import SmolVLMAdapter

MODEL_ADAPTERS: dict[str, type[ModelAdapter]] = {
    "gemma3": Gemma3Adapter,
    "gemma4": Gemma4Adapter,
    "gemma4_unified": Gemma4UnifiedAdapter,
    "idefics3": SmolVLMAdapter,
    "internvl": ModelAdapter,
    "llava": ModelAdapter,
    "llava_next": LlavaNextAdapter,
    "qwen2_vl": Qwen2VLAdapter,
    "qwen2_5_vl": Qwen2VLAdapter,
    "qwen3_vl": Qwen3VLAdapter,
    "qwen3_vl_moe": Qwen3VLAdapter,
    "qwen3_5": Qwen35Adapter,
    "qwen3_5_moe": Qwen35Adapter,
    "qwen4": Qwen4Adapter,
    "qwen4_exp": Qwen4Adapter,
    "qwen4_moe": Qwen4Adapter,
    "smolvlm": SmolVLMAdapter,
}
# Architectures such as LLaVA accept any text model. These have nothing that the paged core omits.
_PLAIN_TEXT_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe"}


def find_adapter_class(config: Any) -> type[ModelAdapter] | None:
    """Return the adapter for a model with the transformers `config`, or None if it needs the general core."""
    text_model_type = config.get_text_config().model_type
    if text_model_type in _PLAIN_TEXT_MODEL_TYPES or text_model_type == f"{config.model_type}_text":
        return MODEL_ADAPTERS.get(config.model_type)
    return None
