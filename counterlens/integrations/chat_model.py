"""The graph as a LangChain chat model."""

import json
from collections.abc import AsyncIterator, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from operator import itemgetter
from typing import Any, Self

from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel, LangSmithParams, ModelProfile
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableLambda, RunnableMap, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.runtime import RunControl
from pydantic import ConfigDict, DirectoryPath, Field, InstanceOf, PrivateAttr, SecretStr, model_validator

from counterlens.decoders.backends.langchain import get_model_name
from counterlens.decoders.messages import ContentPart, Message
from counterlens.errors import ContextLengthError, InputError, SetupError
from counterlens.graph.compiled import ConcurrentBatchMixin
from counterlens.graph.context import GraphContext
from counterlens.graph.events import CANCELLED
from counterlens.graph.graph_cache import PER_GRAPH_SETTINGS, GraphCache
from counterlens.graph.settings import Settings
from counterlens.images.sources import ImageResolver
from counterlens.integrations.chat_run import ChatRequest, ChatRun
from counterlens.integrations.messages import parse_conversation, parse_turns
from counterlens.integrations.output_parsers import (
    convert_output_schema,
    convert_response_format,
    parse_structured_output,
)
from counterlens.integrations.streaming import iterate_in_thread
from counterlens.integrations.tool_calling import parse_tool_config
from counterlens.runtime.devices import resolve_model_name

# LangChain's usual names for fields of `Settings`.
_SETTING_ALIASES = {
    "model_name": "model",
    "max_tokens": "answer_tokens",
    "max_completion_tokens": "answer_tokens",
    "stop_sequences": "stop",
    "timeout": "remote_timeout",
    "max_retries": "remote_retries",
}
# Every call satisfies these: arguments always follow their schema, and a response has at most one tool call.
_IGNORED_KWARGS = ("stream", "strict", "parallel_tool_calls")
_CAPABILITIES = ModelProfile(
    text_inputs=True,
    image_inputs=True,
    pdf_inputs=True,
    audio_inputs=False,
    video_inputs=False,
    image_tool_message=True,
    pdf_tool_message=True,
    text_outputs=True,
    reasoning_output=True,
    tool_calling=True,
    tool_choice=True,
    structured_output=True,
    temperature=True,
)


class ChatContextOverflowError(ContextLengthError, ContextOverflowError):
    """A `ContextLengthError` that LangChain's middleware recognizes."""


class ChatCounterlens(BaseChatModel, ConcurrentBatchMixin):
    """A chat model that answers through the graph.

    A message's content is the answer, its reasoning block is the rationale, and its `response_metadata` is the rest of
    the graph's result.

    Args:
        settings: The graph's settings. By default those of `context`.
        fields: Any field of `Settings`, which overrides `settings`, or of this class. A dict as `profile` is
            LangChain's model profile, and a path is the setting.

    Example:
        >>> chat = ChatCounterlens(method="red", max_tokens=32)
        >>> chat.invoke([HumanMessage([image_block("cup.jpg"), "What is in the cup?"])]).text
    """

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    settings: Settings = Field(default_factory=Settings, frozen=True)
    context: InstanceOf[GraphContext] | None = Field(default=None, frozen=True, exclude=True, repr=False)
    """Supplies components, such as a model or a detector, to the graph."""
    image_folder: DirectoryPath | None = None
    """Messages may name image files inside this directory."""
    fetch_urls: bool = False
    """Messages may name images on the web, or on any other host that this machine reaches."""
    streaming: bool = False
    """Send tokens to callbacks during `invoke` too."""
    logprobs: bool = False
    """Put the log-probability of each token of the answer in `response_metadata["logprobs"]`."""
    top_logprobs: int | None = None
    """The number of alternatives that `logprobs` reports for each token."""
    api_key: SecretStr | None = Field(default=None, exclude=True)
    """Unused. LangChain's standard interface has every chat model accept it."""

    _graph_cache: GraphCache = PrivateAttr()
    _has_custom_profile: bool = PrivateAttr()

    def __init__(self, settings: Settings | None = None, **fields: Any) -> None:
        fields["settings"] = settings
        super().__init__(**fields)
        self._graph_cache = GraphCache(self.settings, context=self.context)
        self._has_custom_profile = isinstance(fields.get("profile"), Mapping)

    @model_validator(mode="before")
    @classmethod
    def _collect_settings(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = _resolve_aliases(fields)
        model_profile = fields.pop("profile") if isinstance(fields.get("profile"), Mapping) else None
        overrides = {name: fields.pop(name) for name in Settings.model_fields if name in fields}
        base_settings = fields.get("settings") or getattr(fields.get("context"), "settings", {})
        settings = Settings(**dict(base_settings) | overrides)
        if settings.review:
            raise ValueError("a chat model cannot pause for review; use build_graph with a checkpointer")
        return fields | {"settings": settings, "profile": model_profile}

    @property
    def graph_cache(self) -> GraphCache:
        return self._graph_cache

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with `update`, which takes what the constructor takes. Loaded models are always shared."""
        return type(self)(**self._get_init_fields() | dict(update or {}))

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self.model_copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._get_init_fields()), ()

    def bind_tools(self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any) -> Runnable:
        """Return a model that may call one of `tools` in each response. Arguments are decoded under their schema.

        Args:
            tools: Functions, `BaseTool`s, pydantic classes, or definitions in OpenAI's or Anthropic's format.
            tool_choice: "auto" (the default), "none", "any" or "required", or the name of the tool to call.
            kwargs: Other arguments for each call, such as `response_format`.
        """
        definitions = [convert_to_openai_tool(tool) for tool in tools]
        parse_tool_config(definitions, tool_choice)  # an invalid choice is raised now, not at the first call
        return self.bind(tools=definitions, tool_choice=tool_choice, **kwargs)

    def with_structured_output(self, schema: Any = None, *, include_raw: bool = False, **kwargs: Any) -> Runnable:
        """Return a runnable whose output follows `schema`. Decoding is constrained for every `method` and `strict`.

        Under `auto`, each field is its own question about the images. With `include_raw`, the raw message has each
        field's value, confidence and evidence in `response_metadata["fields"]`.
        """
        unknown_kwargs = kwargs.keys() - {"method", "strict"}
        if unknown_kwargs:
            raise ValueError(f"with_structured_output has no option {unknown_kwargs.pop()}")
        trace_format = {"kwargs": {"method": "json_schema"}, "schema": schema} if schema else None
        model = self.bind(json_schema=convert_output_schema(schema), ls_structured_output_format=trace_format)
        parser = RunnableLambda(partial(parse_structured_output, schema), name="parse_structured_output")
        if not include_raw:
            return model | parser
        parse_chain = RunnablePassthrough.assign(parsed=itemgetter("raw") | parser, parsing_error=lambda _: None)
        fallback_chain = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=model) | parse_chain.with_fallbacks([fallback_chain], exception_key="parsing_error")

    def get_token_ids(self, text: str) -> list[int]:
        """Return the token ids of `text` under the model's own tokenizer."""
        if self.custom_get_token_ids:
            return self.custom_get_token_ids(text)
        return self._get_tokenizing_model().tokenize(text)

    def get_num_tokens_from_messages(self, messages: list[BaseMessage], tools: Sequence[Any] | None = None) -> int:
        """Return the prompt length of `messages`, with the chat template and the images, plus that of `tools`."""
        context = self._graph_cache.context
        prompt = []
        for turn in parse_turns(convert_to_messages(messages), self._create_resolver()):
            parts: list[ContentPart] = []
            for part in turn.render_parts(context.prompts):
                parts += [part] if isinstance(part, str) else context.load_images([part])
            prompt.append(Message(turn.role, tuple(parts)))
        token_count = self._get_tokenizing_model().count_prompt_tokens(tuple(prompt)) if prompt else 0
        return token_count + sum(self.get_num_tokens(json.dumps(convert_to_openai_tool(tool))) for tool in tools or ())

    def _stream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        return self._generate_chunks(messages, kwargs | {"stop": stop}, RunControl())

    async def _astream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        control = RunControl()
        chunks = self._generate_chunks(messages, kwargs | {"stop": stop}, control)
        async with aclosing(iterate_in_thread(chunks, partial(control.request_drain, CANCELLED))) as async_chunks:
            async for chunk in async_chunks:
                yield chunk

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return _keep_final_rationale(generate_from_stream(self._stream(*args, **kwargs)))

    async def _agenerate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return _keep_final_rationale(await agenerate_from_stream(self._astream(*args, **kwargs)))

    def _generate_chunks(
        self, messages: list[BaseMessage], kwargs: dict[str, Any], control: RunControl
    ) -> Generator[ChatGenerationChunk]:
        try:
            yield from ChatRun(self._graph_cache, self._create_request(messages, kwargs), control).stream()
        except ContextLengthError as error:
            raise ChatContextOverflowError(str(error)) from error

    def _create_request(self, messages: list[BaseMessage], kwargs: dict[str, Any]) -> ChatRequest:
        options = _resolve_aliases({"logprobs": self.logprobs, "top_logprobs": self.top_logprobs} | kwargs)
        for name in _IGNORED_KWARGS:
            options.pop(name, None)
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        schema = options.pop("json_schema", None)
        if schema is None:
            schema = convert_response_format(options.get("response_format"))
        elif not isinstance(schema, dict):
            raise InputError(f"json_schema must be a dict, not {type(schema).__name__}")
        options.pop("response_format", None)
        return ChatRequest(
            conversation=parse_conversation(messages, self._create_resolver()),
            graph_overrides={name: options.pop(name) for name in PER_GRAPH_SETTINGS if name in options},
            input_fields={name: options.pop(name) for name in ("rationale", "choices") if name in options},
            schema=schema,
            tool_config=parse_tool_config(options.pop("tools", None), options.pop("tool_choice", None)),
            logprobs=options.pop("logprobs", False),
            options=options,
        )

    def _create_resolver(self) -> ImageResolver:
        return ImageResolver(self.image_folder, self.fetch_urls)

    def _get_init_fields(self) -> dict[str, Any]:
        """Return the constructor's arguments. A default profile is omitted, because it depends on the others."""
        fields = {name: getattr(self, name) for name in self.model_fields_set}
        if not self._has_custom_profile:
            del fields["profile"]
        return fields

    def _get_tokenizing_model(self) -> Any:
        model = self._graph_cache.context.get_model()
        if not hasattr(model, "tokenize"):
            raise InputError(f"the model {self._get_model_name()} has no local tokenizer; set custom_get_token_ids")
        return model

    def _get_model_name(self, override: Any = None) -> str:
        return get_model_name(
            override or self.settings.model or resolve_model_name(None, self.settings.device, self.settings.precision)
        )

    def _resolve_model_profile(self) -> ModelProfile:
        profile = _CAPABILITIES | {"name": self._get_model_name(), "image_url_inputs": self.fetch_urls}
        if not self.settings.answers_remotely and self.context is None:  # a context may supply any model
            from counterlens.decoders.loading import get_context_length  # imports transformers, which takes seconds

            with suppress(SetupError):  # the first call raises it
                profile["max_input_tokens"] = get_context_length(profile["name"])
        return profile

    @property
    def _llm_type(self) -> str:
        return "counterlens"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """The cache key. It names each model, because an instance holds its API key."""
        rationale_model = self.settings.rationale_model
        parameters = self.settings.model_dump(mode="json", exclude={"model", "rationale_model"})
        return parameters | {
            "model": self._get_model_name(),
            "rationale_model": rationale_model and get_model_name(rationale_model),
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        parameters = {"temperature": self.settings.temperature, "max_tokens": self.settings.answer_tokens} | kwargs
        parameters["model"] = self._get_model_name(kwargs.get("model"))
        return super()._get_ls_params(stop or list(self.settings.stop), **parameters)


def _resolve_aliases(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_SETTING_ALIASES.get(name, name): value for name, value in kwargs.items() if value is not None}


def _keep_final_rationale(result: ChatResult) -> ChatResult:
    """Replace the streamed attempts in `result` with the rationale that the answer used."""
    message = result.generations[0].message
    if message.response_metadata["rationale"]:
        message.additional_kwargs["reasoning_content"] = message.response_metadata["rationale"]
    return result
