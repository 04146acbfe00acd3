"""The compiled graph, which validates its input, runs batches concurrently and propagates cancellation."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.config import get_config_list
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph.state import CompiledStateGraph
from langgraph.runtime import RunControl
from langgraph.types import StateSnapshot
from langgraph.utils.config import ensure_config

from counterlens.errors import InputError
from counterlens.graph.events import CANCELLED
from counterlens.graph.image_store import IMAGE_STORE_CONFIG_KEY, ImageStore, ThreadImageStorage
from counterlens.graph.inputs import validate_input
from counterlens.images.sources import ImageResolver
from counterlens.runtime.compute_thread import check_not_forked
from counterlens.runtime.glibc import limit_malloc_arenas

if TYPE_CHECKING:
    from counterlens.graph.context import GraphContext

CPU_MAX_CONCURRENCY = 64
GPU_MAX_CONCURRENCY = 256


def get_max_concurrency() -> int:
    """Return the default number of runs in flight. The scheduler decides how many of them share a step."""
    import torch  # takes seconds, and building a graph does not need it

    return GPU_MAX_CONCURRENCY if torch.cuda.device_count() else CPU_MAX_CONCURRENCY


class ConcurrentBatchMixin(Runnable):
    """Defaults `max_concurrency` to `get_max_concurrency()`. LangChain's default, sized by cores, is too small."""

    def batch(self, inputs: list[Any], config: Any = None, **kwargs: Any) -> list[Any]:
        """Run `inputs` concurrently under `config`, and return their results in order."""
        return super().batch(inputs, _create_batch_configs(config, len(inputs)), **kwargs)

    def batch_as_completed(self, inputs: Any, config: Any = None, **kwargs: Any) -> Any:
        """Run `inputs` concurrently under `config`, and yield each index and result on completion."""
        return super().batch_as_completed(inputs, _create_batch_configs(config, len(inputs)), **kwargs)


class CounterlensGraph(CompiledStateGraph, ConcurrentBatchMixin):
    """The graph that `build_graph` returns.

    Attributes:
        context: The components that the nodes use. `context.close()` releases them.
        image_resolver: Restricts the paths and URLs that a run reads, for untrusted clients. None reads any path.
            Set it with `graph.copy({"image_resolver": ...})`.
    """

    def __init__(
        self, *, context: GraphContext | None = None, image_resolver: ImageResolver | None = None, **attributes: Any
    ) -> None:
        super().__init__(**attributes)
        self.context: Any = context
        self.image_resolver = image_resolver

    @classmethod
    def from_compiled(cls, graph: CompiledStateGraph, context: GraphContext | None = None) -> CounterlensGraph:
        """Return a copy of the compiled `graph` that has this class and `context`."""
        limit_malloc_arenas()  # before a batch starts its threads
        attributes = {name: value for name, value in vars(graph).items() if name != "__orig_class__"}
        return cls(context=context, **attributes)

    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Iterator[Any]:
        """Validate `input` and stream its run under `config`. Closing the iterator cancels the run."""
        kwargs = self._add_run_defaults(kwargs)
        with closing(self._create_image_store(config)) as image_store:
            input = _prepare_input(input, config, image_store)
            previous_state = self.get_state(config) if self._starts_thread_turn(input, config) else None
            events: Any = super().stream(input, _add_image_store(config, image_store), **kwargs)
            with closing(events):
                try:
                    for event in events:  # noqa: UP028 - `yield from` would wait for the node before the cancellation
                        yield event
                except BaseException as error:
                    kwargs["control"].request_drain(CANCELLED)
                    if previous_state and isinstance(error, InputError):
                        self.update_state(config, _create_rollback_update(previous_state), as_node="answer")
                    raise

    async def astream(self, input: Any, config: Any = None, **kwargs: Any) -> AsyncIterator[Any]:
        """Validate `input` and stream its run under `config`. Cancelling the task cancels the run."""
        kwargs = self._add_run_defaults(kwargs)
        with closing(self._create_image_store(config, asyncio.get_running_loop())) as image_store:
            input = await asyncio.to_thread(_prepare_input, input, config, image_store)
            previous_state = await self.aget_state(config) if self._starts_thread_turn(input, config) else None
            events: Any = super().astream(input, _add_image_store(config, image_store), **kwargs)
            async with aclosing(events):
                try:
                    async for event in events:
                        yield event
                except BaseException as error:
                    kwargs["control"].request_drain(CANCELLED)
                    if previous_state and isinstance(error, InputError):
                        await self.aupdate_state(config, _create_rollback_update(previous_state), as_node="answer")
                    raise

    def _create_image_store(self, config: Any, event_loop: asyncio.AbstractEventLoop | None = None) -> ImageStore:
        checkpointer, configurable = self._resolve_thread(config)
        storage = ThreadImageStorage(checkpointer, str(configurable["thread_id"]), event_loop) if checkpointer else None
        return ImageStore(storage, self.image_resolver)

    def _starts_thread_turn(self, input: Any, config: Any) -> bool:
        """A subgraph starts each run from its parent's state, so only a root graph has earlier turns."""
        checkpointer, configurable = self._resolve_thread(config)
        return isinstance(input, dict) and checkpointer is not None and not configurable.get("checkpoint_ns")

    def _resolve_thread(self, config: Any) -> tuple[BaseCheckpointSaver | None, dict[str, Any]]:
        """Return the checkpointer of a run under `config`, if it has a thread, and its inherited `configurable`."""
        config = ensure_config(self.config, config)
        configurable = config["configurable"]
        return self._resolve_checkpointer(config) if "thread_id" in configurable else None, configurable

    def _add_run_defaults(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {"control": RunControl()}
        if isinstance(self.checkpointer, BaseCheckpointSaver):
            defaults["durability"] = "exit"  # one checkpoint per turn, not per node, since each holds the whole state
        return kwargs | {name: value for name, value in defaults.items() if kwargs.get(name) is None}


def _create_batch_configs(config: Any, input_count: int) -> list[Any]:
    return [
        run_config | {"max_concurrency": run_config.get("max_concurrency") or get_max_concurrency()}
        for run_config in get_config_list(config, input_count)
    ]


def _prepare_input(input: Any, config: Any, image_store: ImageStore) -> Any:
    check_not_forked()
    if isinstance(input, str):
        raise InputError('give the graph a dict: {"images": [...], "question": "..."}')
    if not isinstance(input, dict):  # a Command or None, which resumes a thread
        return input
    is_subgraph = "langgraph_node" in (config or {}).get("metadata", {})
    if is_subgraph and input.get("answer") is not None:  # the parent's state still holds the previous result
        input = input | {"rationale": None}
    update = validate_input(input, image_store)
    image_store.save_added_images()
    return update


def _add_image_store(config: Any, image_store: ImageStore) -> Any:
    config = config or {}
    return config | {"configurable": config.get("configurable", {}) | {IMAGE_STORE_CONFIG_KEY: image_store}}


def _create_rollback_update(previous_state: StateSnapshot) -> dict[str, Any]:
    """Return the update that undoes a refused turn, so that later turns do not inherit its images."""
    return {"images": [], "conversation": [], "parts": [], "choices": []} | previous_state.values
