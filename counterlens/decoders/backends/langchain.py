"""A `TextGenerator` over any LangChain chat model, with a timeout, retries, and API keys redacted from errors."""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage
from langsmith import tracing_context
from pydantic import SecretStr
from tenacity import RetryCallState, Retrying, retry_if_result, stop_after_attempt

from counterlens.decoders.backends.message_converter import (
    DEFAULT_LIMITS,
    PROVIDER_LIMITS,
    convert_prompt_to_messages,
    mark_image_positions,
)
from counterlens.decoders.backends.request_options import (
    create_invoke_kwargs,
    get_ollama_options,
    remove_distribution_options,
    select_sampling_options,
)
from counterlens.decoders.base import TokenCallback
from counterlens.decoders.messages import Prompt
from counterlens.decoders.types import CompletionOutput, SamplingParams
from counterlens.errors import ContextLengthError, DecodingError, SetupError, format_error, import_extra

logger = logging.getLogger(__name__)

API_KEY_VARIABLE = "COUNTERLENS_REMOTE_KEY"
INITIAL_RETRY_DELAY = 0.5  # seconds; it doubles with each retry
MAX_RETRY_DELAY = 60.0  # seconds; a request whose provider asks for more is not retried
REASONING_TOKENS = 8192

_POLL_INTERVAL = 0.1
_MAX_ERROR_LENGTH = 500
_MIN_KEY_LENGTH = 8  # shorter values are placeholders, such as "none"
_PROVIDERS = {"openai": "openai", "anthropic": "anthropic", "google": "google_genai", "ollama": "ollama"}
_FINISH_REASON_KEYS = ("normalized_finish_reason", "finish_reason", "stop_reason", "done_reason")
_REFUSAL_REASONS = {"refusal", "content_filter", "safety", "prohibited_content"}
# A thought opens the reply. Its opening tag is absent if the chat template wrote it, and its closing tag if truncated.
_THOUGHT_PATTERN = re.compile(r"\A(?:\s*<think>.*?(?:</think>|\Z)|(?:(?!<think>).)*?</think>[ \t]*\n)", re.DOTALL)
_UNSUPPORTED_OPTION_PATTERN = re.compile(
    r"Unsupported (value|parameter): \W*(temperature|top_p|\w+_penalty)"
)  # OpenAI's
_RETRY_DELAY_PATTERN = re.compile(r"""retryDelay['"]: *['"](\d+(?:\.\d+)?)s""")  # in the body of Gemini's 429


class RemoteError(DecodingError):
    """A remote model gave no usable response."""


@dataclass(frozen=True)
class LangChainBackend:
    """Generates text with a LangChain chat model.

    Args:
        chat_model: The model, or any runnable from messages to a message or a string.
        name: The model's name in results and errors.
        timeout: Seconds to wait for each attempt.
        max_retries: Further attempts after a transient error.
        provider: Selects the names of the request's options. With None, only `stop` is sent.
        send_defaults: Send the default token limit and temperature too, because `chat_model` has none of its own.
    """

    chat_model: Any = field(repr=False)
    name: str
    timeout: float
    max_retries: int
    provider: str | None = None
    send_defaults: bool = False

    @classmethod
    def from_model(cls, model: Any, url: str | None = None, timeout: float = 60, retries: int = 2) -> LangChainBackend:
        """Create a backend for `model`: a chat model, or "provider:name" served by its provider or at `url`."""
        if isinstance(model, str):
            chat_model = _create_chat_model(model, url, timeout)
            provider = _detect_provider(chat_model) or model.partition(":")[0]
            return cls(chat_model, model, timeout, retries, provider, send_defaults=True)
        has_own_retries = getattr(_unwrap_model(model), "max_retries", 0) != 0
        return cls(model, get_model_name(model), timeout, 0 if has_own_retries else retries, _detect_provider(model))

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams, on_token: TokenCallback | None = None
    ) -> CompletionOutput:
        """Generate a completion of `prompt` under `sampling_params`. `on_token` receives its text in one piece.

        A reasoning model may spend the whole token limit before its answer. It is then called once more, with
        `REASONING_TOKENS` added.
        """
        on_token = on_token or (lambda text: None)
        output = self._generate_once(prompt, sampling_params, on_token)
        if output.cut_off and not output.text:
            max_tokens = sampling_params.max_tokens + REASONING_TOKENS
            logger.info("%s", self._format_message(f"reached its limit before answering; retrying with {max_tokens}"))
            output = self._generate_once(prompt, replace(sampling_params, max_tokens=max_tokens), on_token)
        if not output.text:
            raise RemoteError(self._format_message("gave an empty reply"))
        on_token(output.text)
        return output

    def _generate_once(
        self, prompt: Prompt, sampling_params: SamplingParams, on_token: TokenCallback
    ) -> CompletionOutput:
        response = self._request_response(prompt, sampling_params, on_token)
        finish_reasons = {str(response.response_metadata.get(key)).lower() for key in _FINISH_REASON_KEYS}
        text = _redact_keys(_THOUGHT_PATTERN.sub("", response.text).strip(), self.chat_model)
        refusal = response.additional_kwargs.get("refusal")
        if refusal or finish_reasons & _REFUSAL_REASONS:
            raise RemoteError(self._format_message(f"refused: {refusal or text or 'it gave no reason'}"))
        usage: Any = response.usage_metadata or {}
        is_truncated = bool(finish_reasons & {"length", "max_tokens"})
        return CompletionOutput(text, usage.get("output_tokens"), is_truncated, prompt_tokens=usage.get("input_tokens"))

    def _request_response(self, prompt: Prompt, sampling_params: SamplingParams, on_token: TokenCallback) -> AIMessage:
        chat_model = _unwrap_model(self.chat_model)
        limits = PROVIDER_LIMITS.get(self.provider or "", DEFAULT_LIMITS)
        messages = convert_prompt_to_messages(prompt, limits)
        options = select_sampling_options(sampling_params, self.send_defaults)
        if (getattr(chat_model, "profile", None) or {}).get("temperature") is False:
            options = remove_distribution_options(options)
        if self.provider == "ollama":
            messages = mark_image_positions(messages)
            options = get_ollama_options(chat_model, prompt, sampling_params.max_tokens, limits.max_edge) | options
        create_kwargs = partial(create_invoke_kwargs, self.provider, schema=sampling_params.schema)
        try:
            return self._invoke_with_retries(messages, create_kwargs(options), on_token)
        except RemoteError as error:
            if not _UNSUPPORTED_OPTION_PATTERN.search(str(error)):
                raise
            logger.info("%s; retrying without the temperature, top_p and penalties", error)
        return self._invoke_with_retries(messages, create_kwargs(remove_distribution_options(options)), on_token)

    def _invoke_with_retries(self, messages: list[Any], kwargs: dict[str, Any], on_token: TokenCallback) -> AIMessage:
        """Errors are passed as values, so that no `RemoteError` is chained to one whose text may quote the API key."""

        def wait_before_retry(delay: float) -> None:
            _wait_for_future(Future(), delay, on_token)

        retrying = Retrying(
            retry=retry_if_result(_is_retryable),
            stop=stop_after_attempt(self.max_retries + 1),
            wait=_get_retry_delay,
            sleep=wait_before_retry,
            before_sleep=self._log_retry,
            retry_error_callback=_get_outcome,
        )
        outcome = retrying(self._invoke_with_timeout, messages, kwargs, on_token)
        if not isinstance(outcome, BaseException):
            return outcome
        attempt_count = retrying.statistics["attempt_number"]
        summary = f"failed {attempt_count} times" if attempt_count > 1 else "failed"
        error_type = ContextLengthError if _is_context_overflow(outcome) else RemoteError
        raise error_type(self._format_message(f"{summary}: {_format_cause(outcome)}"))

    def _invoke_with_timeout(
        self, messages: list[Any], kwargs: dict[str, Any], on_token: TokenCallback
    ) -> AIMessage | BaseException:
        """Invoke on a daemon thread, so that a client with no timeout blocks neither the run nor the exit."""
        future: Future[AIMessage] = Future()

        def invoke_model() -> None:
            try:
                with tracing_context(enabled=False):  # a trace would record an error that quotes the API key
                    response = self.chat_model.invoke(messages, **kwargs)
                future.set_result(AIMessage(response) if isinstance(response, str) else response)
            except Exception as error:
                if type(error).__name__ == "LengthFinishReasonError":  # OpenAI's client raises it for truncated JSON
                    future.set_result(_recover_truncated_message(error))
                else:
                    future.set_exception(error)

        threading.Thread(target=invoke_model, name="counterlens-remote", daemon=True).start()
        if not _wait_for_future(future, self.timeout, on_token):
            return TimeoutError(f"timed out after {self.timeout:g} s")
        return future.exception() or future.result()

    def _log_retry(self, state: RetryCallState) -> None:
        cause = _format_cause(_get_outcome(state))
        message = f"failed on attempt {state.attempt_number}, retrying in {state.upcoming_sleep:.1f} s: {cause}"
        logger.info("%s", self._format_message(message))

    def _format_message(self, detail: str) -> str:
        message = _redact_keys(f"the remote model {self.name} {detail}", self.chat_model)
        return " ".join(message.split())[:_MAX_ERROR_LENGTH]


def get_model_name(model: Any) -> str:
    """Return the name of `model`, a string or a chat model. It is never the repr, which may hold an API key."""
    if isinstance(model, str):
        return model
    model = _unwrap_model(model)
    names = (getattr(model, attribute, None) for attribute in ("model_name", "model"))
    return next((name for name in names if isinstance(name, str)), type(model).__name__)


def _unwrap_model(model: Any) -> Any:
    """Return the chat model under `bind`, `with_config` and `with_retry`."""
    while "bound" in getattr(model, "__dict__", {}):
        model = model.bound
    return model


def _detect_provider(model: Any) -> str | None:
    """Return the provider whose LangChain package defines the class of `model` or one of its bases."""
    packages = {base.__module__.partition(".")[0] for base in type(_unwrap_model(model)).__mro__}
    return next((provider for provider, package in _PROVIDERS.items() if f"langchain_{package}" in packages), None)


def _recover_truncated_message(error: Any) -> AIMessage:
    text = error.completion.choices[0].message.content or ""
    return AIMessage(text, response_metadata={"finish_reason": "length"})


def _create_chat_model(name: str, url: str | None, timeout: float) -> Any:
    provider, _, model = name.partition(":")
    if not model:
        raise SetupError(f"remote model {name}: write it as provider:name, with one of {', '.join(_PROVIDERS)}")
    provider = _PROVIDERS.get(provider, provider)
    if provider in _PROVIDERS.values():
        import_extra(f"langchain_{provider}", "remote")
    init_chat_model = import_extra("langchain.chat_models", "remote").init_chat_model
    try:
        return init_chat_model(model, model_provider=provider, **_get_client_kwargs(provider, url, timeout))
    except Exception as error:  # each provider has its own error for a missing API key
        raise SetupError(f"remote model {name}: {_redact_keys(format_error(error))[:_MAX_ERROR_LENGTH]}") from None


def _get_client_kwargs(provider: str, url: str | None, timeout: float) -> dict[str, Any]:
    """Disable the client's own retries, and never send the provider's API key to a custom `url`."""
    api_key = os.environ.get(API_KEY_VARIABLE)
    kwargs: dict[str, Any] = {"base_url": url} if url else {}
    if provider == "ollama":
        kwargs["client_kwargs"] = {"timeout": timeout}
        if url and api_key:
            kwargs["client_kwargs"]["headers"] = {"Authorization": f"Bearer {api_key}"}
        return kwargs
    kwargs["timeout"] = timeout
    kwargs["max_retries"] = 1 if provider == "google_genai" else 0  # Google's client counts attempts
    if url:
        kwargs["api_key"] = api_key or "none"
    return kwargs


def _wait_for_future(future: Future[Any], timeout: float, on_token: TokenCallback) -> bool:
    """Return whether `future` finishes within `timeout`. `on_token` is polled, and cancels the wait by raising."""
    deadline = time.monotonic() + timeout
    while (remaining := deadline - time.monotonic()) > 0:
        if wait([future], min(remaining, _POLL_INTERVAL)).done:
            return True
        on_token("")
    return False


def _get_outcome(state: RetryCallState) -> Any:
    assert state.outcome is not None
    return state.outcome.result()


def _get_retry_delay(state: RetryCallState) -> float:
    """Return the delay that the provider requests, or else an exponential backoff with jitter."""
    requested_delay = _get_requested_delay(_get_outcome(state))
    if requested_delay is not None:
        return requested_delay
    return min(INITIAL_RETRY_DELAY * 2 ** (state.attempt_number - 1), MAX_RETRY_DELAY) * random.uniform(0.75, 1)


def _get_requested_delay(error: Any) -> float | None:
    match = _RETRY_DELAY_PATTERN.search(str(error))
    if match:
        return float(match[1])
    try:
        return float(error.response.headers["retry-after"])
    except AttributeError, KeyError, ValueError:
        return None


def _is_retryable(outcome: AIMessage | BaseException) -> bool:
    if not isinstance(outcome, BaseException):
        return False
    if getattr(outcome, "code", None) == "insufficient_quota":  # OpenAI reports an exhausted quota as a 429
        return False
    if (_get_requested_delay(outcome) or 0) > MAX_RETRY_DELAY:
        return False
    status_code = getattr(outcome, "status_code", None)
    if isinstance(status_code, int):
        return status_code in (408, 429) or status_code >= 500
    # Matched by name, because the providers' clients use either httpx or httpx2.
    is_transport_error = any(base.__name__ == "TransportError" for base in type(outcome).__mro__)
    return getattr(outcome, "is_retryable", is_transport_error or isinstance(outcome, TimeoutError | ConnectionError))


def _is_context_overflow(error: BaseException) -> bool:
    return isinstance(error, ContextOverflowError) or getattr(error, "code", None) == "context_length_exceeded"


def _format_cause(error: BaseException) -> str:
    return str(error) if type(error) is TimeoutError else format_error(error)


def _redact_keys(text: str, chat_model: Any = None) -> str:
    for key in sorted(_iter_keys(chat_model), key=len, reverse=True):
        if len(key) >= _MIN_KEY_LENGTH:
            text = text.replace(key, "[key]")
    return text


def _iter_keys(chat_model: Any) -> Iterator[str]:
    yield from (value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN")))
    for value in getattr(_unwrap_model(chat_model), "__dict__", {}).values():
        if isinstance(value, SecretStr):
            yield value.get_secret_value()
    for value in (getattr(chat_model, "default_headers", None) or {}).values():
        yield str(value).removeprefix("Bearer ")
