"""The decode loop of the general core."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from counterlens.decoders.engine.request import Request
from counterlens.decoders.engine.sampler import process_logits
from counterlens.decoders.general.stream import Stream, StreamFactory
from counterlens.decoders.stats import EngineStats
from counterlens.errors import DecodingError
from counterlens.runtime.compute_thread import submit_to_compute_thread

_MAX_RUNNING_REQUESTS = 8  # each holds a cache for every stream


@dataclass
class _RunningRequest:
    request: Request
    streams: list[Stream] = field(default_factory=list)
    num_appended_tokens: int = 0


class GeneralEngineCore:
    """An `EngineCore` that runs each stream alone through `model`'s own forward pass and cache.

    Running requests take one step in turn, each as a separate job on the compute thread.
    """

    def __init__(self, model: Any) -> None:
        self._stream_factory = StreamFactory(model)
        self._lock = threading.Lock()  # guards the next two attributes
        self._waiting: deque[Request] = deque()
        self._num_running = 0
        self._num_steps = 0

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Queue `requests`."""
        with self._lock:
            self._waiting.extend(requests)
        self._start_waiting_requests()

    def clear_caches(self) -> None:
        """Forget the cached image features and prompts."""
        self._stream_factory.clear_caches()

    def get_stats(self) -> EngineStats:
        """Return the statistics of the queue."""
        return EngineStats(len(self._waiting), self._num_running, steps_total=self._num_steps)

    def _start_waiting_requests(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self._num_running >= _MAX_RUNNING_REQUESTS:
                    return
                running = _RunningRequest(self._waiting.popleft())
                self._num_running += 1
            self._queue_step(running)

    def _queue_step(self, running: _RunningRequest) -> None:
        try:
            submit_to_compute_thread(lambda: self._run_step(running))
        except Exception as error:  # the interpreter is exiting, or the process has forked
            running.request.finish(error)
            with self._lock:
                self._num_running -= 1

    def _run_step(self, running: _RunningRequest) -> None:
        request = running.request
        try:
            if not request.is_finished:
                with torch.inference_mode():
                    process_logits([request], self._compute_logits(running))
                self._num_steps += 1
        except torch.OutOfMemoryError, MemoryError:
            self.clear_caches()
            request.finish(DecodingError("out of memory; use fewer images or shots, or a smaller model"))
        except Exception as error:
            request.finish(error)
        if request.is_finished:
            with self._lock:
                self._num_running -= 1
        else:
            self._queue_step(running)
        self._start_waiting_requests()

    def _compute_logits(self, running: _RunningRequest) -> Tensor:
        """Append the request's new output tokens to each stream, and return the rows that `process_logits` takes."""
        request = running.request
        if not running.streams:
            running.streams = [self._stream_factory.create_stream(prompt) for prompt in request.prompts]  # type: ignore[arg-type]
        new_token_ids = request.output_token_ids[running.num_appended_tokens :]
        running.num_appended_tokens += len(new_token_ids)
        rows = []
        for stream in running.streams:
            stream_rows = [stream.logits]
            for token_id in new_token_ids:
                stream.append_token(token_id)
                stream_rows.append(stream.logits)
            rows += stream_rows[-request.num_logits :]
        return torch.stack(rows)
