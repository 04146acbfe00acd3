"""Decides which tokens each step computes. It runs no model and holds no tensor."""

import logging
from collections import deque
from dataclasses import dataclass, field

from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.engine.kv_cache_manager import KVCacheManager
from counterlens.decoders.engine.request import Request
from counterlens.decoders.engine.sequence import Sequence, SequenceGroup
from counterlens.decoders.models.adapter import ModelAdapter

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ScheduledSequence:
    """A step computes `token_ids` at index `start` of `sequence`, and returns logits for the last `num_logits`."""

    sequence: Sequence
    start: int
    token_ids: list[int]
    num_logits: int

    @property
    def end(self) -> int:
        """The index after the last computed token."""
        return self.start + len(self.token_ids)


@dataclass
class SchedulerOutput:
    """One step's work.

    Attributes:
        groups: The requests that have tokens in the step.
        sequences: Their tokens, in the order of the forward pass.
        sampled_requests: The requests that receive logits, in the same order. The others are in a chunked prefill.
        num_tokens: The total number of tokens in `sequences`.
    """

    groups: list[SequenceGroup] = field(default_factory=list)
    sequences: list[ScheduledSequence] = field(default_factory=list)
    sampled_requests: list[Request] = field(default_factory=list)
    num_tokens: int = 0


class Scheduler:
    """Schedules requests first come, first served, within the limits of `config`.

    Blocks are allocated as sequences grow. When none is free, the newest request is preempted, and is recomputed later.

    Attributes:
        max_num_seqs: Starts as `config.max_num_seqs`. Error recovery lowers it.
        max_num_batched_tokens: Likewise.
    """

    def __init__(self, config: EngineConfig, adapter: ModelAdapter) -> None:
        self.kv_cache_manager = KVCacheManager(config, adapter)
        self.waiting: deque[SequenceGroup] = deque()
        self.running: list[SequenceGroup] = []
        self.num_preemptions = 0
        self.num_prefix_cache_hit_tokens = 0
        self._config = config
        self._can_draft = not adapter.has_recurrent_state  # that state cannot be rolled back
        self._can_split_images = not any(spec and spec.is_bidirectional for spec in adapter.get_kv_cache_specs())
        self.reset_limits()

    def reset_limits(self) -> None:
        """Restore the configured batch limits."""
        self.max_num_seqs = self._config.max_num_seqs
        self.max_num_batched_tokens = self._config.max_num_batched_tokens

    def schedule(self) -> SchedulerOutput:
        """Return the next step, with its blocks allocated. Running requests come first, then waiting ones."""
        self.remove_finished_requests()
        output = SchedulerOutput()
        num_preemptions = self.num_preemptions
        num_seqs = sum(len(group.sequences) for group in self.running)
        max_num_draft_tokens = 0
        if self.running and not self.waiting:
            max_num_draft_tokens = max(0, self._config.max_num_speculative_tokens // num_seqs - 1)
        index = 0
        while index < len(self.running):
            group = self.running[index]
            if self._schedule_group(group, output, max_num_draft_tokens):
                index += 1
            else:
                self._preempt_newest_request()
                max_num_draft_tokens = 0
        while self.waiting and self.num_preemptions == num_preemptions:
            group = self.waiting[0]
            num_seqs += len(group.sequences)
            is_batch_full = num_seqs > self.max_num_seqs or output.num_tokens >= self.max_num_batched_tokens
            if self.running and is_batch_full:
                break
            self.running.append(self.waiting.popleft())
            if not self._schedule_group(group, output, 0):
                self._requeue_newest_request()
                break
        return output

    def update_from_output(self, output: SchedulerOutput) -> None:
        """Record that `output` was computed, and that its sampled requests have their new tokens."""
        for group in output.groups:
            group.append_output_tokens()
        for scheduled in output.sequences:
            sequence = scheduled.sequence
            # Rejected draft tokens were computed, but are not in `token_ids`.
            sequence.num_computed_tokens = min(scheduled.end, len(sequence.token_ids) - 1)
            if scheduled.end in sequence.snapshot_lengths and not scheduled.num_logits:
                self.kv_cache_manager.save_snapshot(sequence)
        self.remove_finished_requests()

    def remove_finished_requests(self) -> None:
        """Free the requests that have completed, failed or been cancelled."""
        self.waiting = deque(group for group in self.waiting if not group.request.is_finished)
        for group in [group for group in self.running if group.request.is_finished]:
            self.running.remove(group)
            self._free_group(group)

    def requeue_running_requests(self) -> None:
        """Requeue every running request and forget the prefix cache, whose blocks a failed step left unwritten."""
        while self.running:
            self._requeue_newest_request()
        self.kv_cache_manager.reset_prefix_cache()

    def _schedule_group(self, group: SequenceGroup, output: SchedulerOutput, max_num_draft_tokens: int) -> bool:
        """Add the next tokens of `group` to `output`. Return False if its sequences do not fit in the free blocks."""
        manager, request = self.kv_cache_manager, group.request
        draft_token_ids = request.propose_draft_tokens(max_num_draft_tokens) if self._can_draft else []
        num_logits = request.num_logits
        num_hit_tokens = num_prefill_tokens = num_missing_blocks = 0
        for sequence in group.sequences:
            num_tokens = len(sequence.token_ids) + len(draft_token_ids)
            if sequence.num_computed_tokens < num_tokens - num_logits:
                num_hit_tokens += manager.reuse_cached_prefix(sequence, num_tokens - num_logits)
                num_prefill_tokens += num_tokens - num_logits - sequence.num_computed_tokens
            num_missing_blocks += manager.count_missing_blocks(sequence, num_tokens)
        if num_missing_blocks > manager.block_pool.num_free_blocks:
            return False
        self.num_prefix_cache_hit_tokens += num_hit_tokens
        token_budget = self._get_token_budget(output)
        has_pending_snapshot = any(self._get_next_snapshot_length(sequence) for sequence in group.sequences)
        if num_prefill_tokens > token_budget or has_pending_snapshot:
            self._schedule_prefill_chunks(group, output, token_budget, num_logits - len(draft_token_ids))
            return True
        # Every stream gets its logits in the same step.
        for sequence in group.sequences:
            token_ids = sequence.token_ids[sequence.num_computed_tokens :] + draft_token_ids
            self._add_tokens(sequence, token_ids, num_logits, output)
        output.groups.append(group)
        output.sampled_requests.append(request)
        return True

    def _schedule_prefill_chunks(
        self, group: SequenceGroup, output: SchedulerOutput, token_budget: int, num_final_tokens: int
    ) -> None:
        """Add about `token_budget` tokens of `group`, but none of the last `num_final_tokens` of a sequence."""
        num_sequences = len(output.sequences)
        for sequence in group.sequences:
            start = sequence.num_computed_tokens
            limit = len(sequence.token_ids) - num_final_tokens
            if snapshot_length := self._get_next_snapshot_length(sequence):
                if self._is_snapshot_scheduled(sequence, snapshot_length, output):
                    continue
                limit = min(limit, snapshot_length)
            if token_budget > 0 and start < limit:
                end = min(self._align_chunk_end(sequence, start + token_budget), limit)
                self._add_tokens(sequence, sequence.token_ids[start:end], 0, output)
                token_budget -= end - start
        if len(output.sequences) > num_sequences:
            output.groups.append(group)

    def _add_tokens(self, sequence: Sequence, token_ids: list[int], num_logits: int, output: SchedulerOutput) -> None:
        scheduled = ScheduledSequence(sequence, sequence.num_computed_tokens, token_ids, num_logits)
        self.kv_cache_manager.allocate_slots(sequence, scheduled.end)
        output.sequences.append(scheduled)
        output.num_tokens += len(token_ids)

    def _get_token_budget(self, output: SchedulerOutput) -> int:
        """Return one request's prefill budget. Beside others it is half a step's, so that no prompt blocks them."""
        is_alone = len(self.running) + len(self.waiting) == 1
        request_budget = self.max_num_batched_tokens if is_alone else max(1, self.max_num_batched_tokens // 2)
        return max(0, min(request_budget, self.max_num_batched_tokens - output.num_tokens))

    def _align_chunk_end(self, sequence: Sequence, end: int) -> int:
        """Round `end` up to a block boundary, and past an image whose tokens attend to each other."""
        end += -end % self._config.block_size
        for image in () if self._can_split_images else sequence.prompt.images:
            if image.token_indices[0] < end <= image.token_indices[-1]:
                return int(image.token_indices[-1]) + 1
        return end

    def _get_next_snapshot_length(self, sequence: Sequence) -> int | None:
        return next((length for length in sequence.snapshot_lengths if length > sequence.num_computed_tokens), None)

    def _is_snapshot_scheduled(self, sequence: Sequence, length: int, output: SchedulerOutput) -> bool:
        """Return whether `output` already computes toward the snapshot at `length`, which `sequence` can then reuse."""
        index = length // self._config.block_size - 1
        return any(
            scheduled.end <= length
            and length in scheduled.sequence.snapshot_lengths
            and scheduled.sequence.block_hashes[index] == sequence.block_hashes[index]
            for scheduled in output.sequences
        )

    def _preempt_newest_request(self) -> None:
        logger.info("The KV cache is full; preempting one of %d running requests", len(self.running))
        self.num_preemptions += 1
        self._requeue_newest_request()

    def _requeue_newest_request(self) -> None:
        group = self.running.pop()
        self._free_group(group)
        self.waiting.appendleft(group)

    def _free_group(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            self.kv_cache_manager.free_sequence(sequence)
