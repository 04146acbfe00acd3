"""The decode loop: schedule, execute, sample."""

import logging
import threading
from collections.abc import Sequence
from typing import Protocol

import torch

from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.engine.model_runner import ModelRunner
from counterlens.decoders.engine.request import Request
from counterlens.decoders.engine.sampler import process_logits
from counterlens.decoders.engine.scheduler import Scheduler, SchedulerOutput
from counterlens.decoders.engine.sequence import SequenceGroup, create_sequence_groups
from counterlens.decoders.models.adapter import ModelAdapter
from counterlens.decoders.stats import EngineStats
from counterlens.errors import DecodingError
from counterlens.runtime.compute_thread import run_on_compute_thread, submit_to_compute_thread

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY_ERRORS = (torch.OutOfMemoryError, MemoryError)
_MIN_NUM_BATCHED_TOKENS = 32


class EngineCore(Protocol):
    """Runs a model for an `Engine`. Any thread may call these methods."""

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Start `requests`. Each is passed to `process_logits` until it `is_finished`, or is ended by `finish`."""

    def clear_caches(self) -> None:
        """Forget the cached prefixes."""

    def get_stats(self) -> EngineStats:
        """Return the statistics of the queue and the KV cache, without waiting for a step."""


class PagedEngineCore:
    """An `EngineCore` with continuous batching over a paged KV cache.

    Each step is a separate job on the compute thread, so that other models run between steps.

    Args:
        adapter: The model.
        config: The limits.
        model_runner: Executes the steps. By default, a `ModelRunner` for `adapter` and `config`.
    """

    def __init__(self, adapter: ModelAdapter, config: EngineConfig, model_runner: ModelRunner | None = None) -> None:
        self._adapter = adapter
        self._config = config
        self._scheduler = Scheduler(config, adapter)
        self._model_runner = model_runner or ModelRunner(adapter, config)
        self._lock = threading.Lock()  # guards the next two attributes
        self._new_groups: list[SequenceGroup] = []
        self._is_step_queued = False
        self._num_steps = 0
        self._num_computed_tokens = 0

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Queue `requests`. Raise `DecodingError` if one would not fit in the KV cache even alone."""
        for request in requests:
            self._fit_to_cache(request)
        groups = create_sequence_groups(list(requests), self._config.block_size, self._adapter.has_recurrent_state)
        with self._lock:
            if not self._is_step_queued:
                submit_to_compute_thread(self._run_step)
                self._is_step_queued = True
            self._new_groups.extend(groups)

    def clear_caches(self) -> None:
        """Forget the cached prefixes."""
        run_on_compute_thread(self._scheduler.kv_cache_manager.reset_prefix_cache)

    def get_stats(self) -> EngineStats:
        """Return the statistics of the queue and the KV cache."""
        block_pool = self._scheduler.kv_cache_manager.block_pool
        return EngineStats(
            num_requests_waiting=len(self._scheduler.waiting) + len(self._new_groups),
            num_requests_running=len(self._scheduler.running),
            kv_cache_usage=1 - block_pool.num_free_blocks / block_pool.num_blocks,
            steps_total=self._num_steps,
            computed_tokens_total=self._num_computed_tokens,
            prefix_cache_hit_tokens_total=self._scheduler.num_prefix_cache_hit_tokens,
            preemptions_total=self._scheduler.num_preemptions,
        )

    def _fit_to_cache(self, request: Request) -> None:
        block_size = self._config.block_size
        num_prompt_blocks = sum(-(-len(prompt.token_ids) // block_size) for prompt in request.prompts)
        num_spare_blocks = self._config.num_blocks - num_prompt_blocks
        if num_spare_blocks < 0:
            raise DecodingError(
                f"out of memory for even one question: it needs {num_prompt_blocks * block_size} tokens of KV cache, "
                f"and there are {self._config.num_blocks * block_size}; use fewer images or shots, or a smaller model"
            )
        request.limit_output_length(num_spare_blocks // len(request.prompts) * block_size + 1)

    def _run_step(self) -> None:
        scheduler = self._scheduler
        with self._lock:
            scheduler.waiting.extend(self._new_groups)
            self._new_groups.clear()
        try:
            self._step()
        except Exception as error:  # not caused by a request, but no caller may be left waiting
            self._fail_all_requests(error)
        with self._lock:
            self._is_step_queued = bool(self._new_groups or scheduler.waiting or scheduler.running)
            if not self._is_step_queued:
                scheduler.reset_limits()
                return
            try:
                submit_to_compute_thread(self._run_step)
            except RuntimeError as error:  # the interpreter is exiting, and waits for the callers' threads
                self._is_step_queued = False
                scheduler.waiting.extend(self._new_groups)
                self._new_groups.clear()
                self._fail_all_requests(error)

    @torch.inference_mode()
    def _step(self) -> None:
        output = self._scheduler.schedule()
        if not output.sequences:
            return
        self._num_steps += 1
        self._num_computed_tokens += output.num_tokens
        try:
            logits = self._model_runner.execute_model(output.sequences)
            process_logits(output.sampled_requests, logits)
        except Exception as error:
            self._recover_from_error(error, output)
            return
        self._scheduler.update_from_output(output)

    def _recover_from_error(self, error: Exception, output: SchedulerOutput) -> None:
        """Retry the step of `output` in batches of half its size. A request fails only if it fails alone."""
        scheduler = self._scheduler
        is_out_of_memory = isinstance(error, _OUT_OF_MEMORY_ERRORS)
        can_shrink_chunks = is_out_of_memory and scheduler.max_num_batched_tokens > _MIN_NUM_BATCHED_TOKENS
        if len(scheduler.running) > 1 or can_shrink_chunks:
            logger.warning("A step of %d tokens failed with %r; halving the batch size", output.num_tokens, error)
            scheduler.max_num_seqs = sum(len(group.sequences) for group in scheduler.running) // 2
            if can_shrink_chunks:
                num_tokens = min(output.num_tokens, scheduler.max_num_batched_tokens)
                scheduler.max_num_batched_tokens = max(_MIN_NUM_BATCHED_TOKENS, num_tokens // 2)
        else:
            message = "out of memory for even one question; use fewer images or shots, or a smaller model"
            output.groups[0].request.finish(DecodingError(message) if is_out_of_memory else error)
            scheduler.reset_limits()
        for group in output.groups:
            group.append_output_tokens()
        scheduler.requeue_running_requests()

    def _fail_all_requests(self, error: Exception) -> None:
        self._scheduler.requeue_running_requests()
        while self._scheduler.waiting:
            self._scheduler.waiting.pop().request.finish(error)
