"""Translates `SamplingParams` to the keyword arguments of each provider's LangChain chat model."""

from typing import Any

from counterlens.decoders.json_schemas import JsonSchema
from counterlens.decoders.messages import Prompt
from counterlens.decoders.types import SamplingParams

# Ollama's default context is 4,096 tokens, and it truncates a longer prompt without an error.
_MIN_OLLAMA_CONTEXT = 4096
_OLLAMA_BYTES_PER_TOKEN = 2  # an underestimate, so that the context is not too small
_OLLAMA_PATCH_EDGE = 28  # pixels per image token for Qwen, which has the most tokens per pixel
_MIN_OLLAMA_IMAGE_TOKENS = 1024  # other families resize a small image to a fixed grid
_OLLAMA_OPTION_NAMES = (
    *("mirostat", "mirostat_eta", "mirostat_tau", "num_ctx", "num_gpu", "num_thread", "num_predict"),
    *("repeat_last_n", "repeat_penalty", "temperature", "seed", "stop", "tfs_z", "top_k", "top_p"),
)
_SAMPLING_FIELDS = ("max_tokens", "temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


def select_sampling_options(sampling_params: SamplingParams, send_defaults: bool) -> dict[str, Any]:
    """Return the fields of `sampling_params` to send, under OpenAI's names.

    A field at its default is omitted, so that the chat model's own setting applies. With `send_defaults`, `max_tokens`
    and `temperature` are always sent, because the providers' defaults differ from ours.
    """
    defaults = SamplingParams()
    required_names = ("max_tokens", "temperature") if send_defaults else ()
    options = {
        name: getattr(sampling_params, name)
        for name in _SAMPLING_FIELDS
        if name in required_names or getattr(sampling_params, name) != getattr(defaults, name)
    }
    if sampling_params.stop:
        options["stop"] = list(sampling_params.stop)
    return options


def remove_distribution_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without the temperature, `top_p` and the penalties, which many reasoning models refuse."""
    return {name: value for name, value in options.items() if name in ("max_tokens", "seed", "stop")}


def create_invoke_kwargs(provider: str | None, options: dict[str, Any], schema: JsonSchema | None) -> dict[str, Any]:
    """Return the arguments of `invoke` for `options` and `schema`. A `provider` of None takes neither."""
    kwargs = dict(options)
    match provider:
        case None:
            return {name: value for name, value in options.items() if name == "stop"}
        case "anthropic":  # it has no seed, no penalties and no schema for an arbitrary object
            kwargs = {name: options[name] for name in ("max_tokens", "temperature", "top_p", "stop") if name in options}
            if "top_p" in kwargs and kwargs.get("temperature"):  # it refuses both together
                del kwargs["top_p"]
            if schema is not None and not _is_any_object(schema):
                kwargs["response_format"] = _create_response_format(schema)
        case "google":
            if "max_tokens" in kwargs:
                kwargs["max_output_tokens"] = kwargs.pop("max_tokens")
            if "seed" in kwargs:
                kwargs["seed"] %= 2**31
            if schema is not None:
                kwargs |= {"response_mime_type": "application/json", "response_json_schema": schema}
        case "ollama":
            if "max_tokens" in kwargs:
                kwargs["num_predict"] = kwargs.pop("max_tokens")
            kwargs = {"options": kwargs} if schema is None else {"options": kwargs, "format": schema}
        case _ if schema is not None:
            kwargs["response_format"] = _create_response_format(schema)
    return kwargs


def get_ollama_options(chat_model: Any, prompt: Prompt, max_tokens: int, max_edge: int) -> dict[str, Any]:
    """Return the options of `chat_model`, which a call's would replace, with a `num_ctx` that fits `prompt`.

    `num_ctx` is a power of two, because Ollama reloads the model whenever it changes.
    """
    token_count = max_tokens
    for message in prompt:
        for part in message.parts:
            if isinstance(part, str):
                token_count += len(part.encode(errors="replace")) // _OLLAMA_BYTES_PER_TOKEN
            else:
                width, height = part.size
                scale = min(1, min(max_edge, part.edge or max_edge) / max(width, height))
                patch_count = int(width * height * (scale / _OLLAMA_PATCH_EDGE) ** 2)
                token_count += max(patch_count, _MIN_OLLAMA_IMAGE_TOKENS)
    options = {name: value for name in _OLLAMA_OPTION_NAMES if (value := getattr(chat_model, name, None)) is not None}
    return {"num_ctx": max(1 << token_count.bit_length(), _MIN_OLLAMA_CONTEXT)} | options


def _is_any_object(schema: JsonSchema) -> bool:
    return schema == {"type": "object"}


def _create_response_format(schema: JsonSchema) -> dict[str, Any]:
    if _is_any_object(schema):
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "response", "schema": schema}}
