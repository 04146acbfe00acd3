"""The scheduler and the KV cache manager, on a simulated model whose cache holds the prefixes themselves."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from counterlens.decoders.combiners import select_single_stream
from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.engine.input_processor import ProcessedPrompt, PromptImage
from counterlens.decoders.engine.request import Request
from counterlens.decoders.engine.scheduler import Scheduler
from counterlens.decoders.engine.sequence import create_sequence_groups


class FakeRequest(Request):
    """Outputs `max_tokens` ones."""

    num_logits = 1

    def __init__(self, prompts, max_tokens):
        super().__init__(prompts, select_single_stream)
        self.max_tokens = max_tokens

    def limit_output_length(self, max_num_tokens):
        raise NotImplementedError


def create_prompt(token_ids, image_key=None):
    """An image takes the three tokens after the first."""
    if image_key is None:
        return ProcessedPrompt(token_ids, torch.arange(len(token_ids))[None], [])
    token_ids = [0, 9, 9, 9, *token_ids]
    return ProcessedPrompt(token_ids, torch.arange(len(token_ids))[None], [PromptImage(image_key, {}, np.arange(1, 4))])


def get_prefix(sequence, length):
    images = sequence.prompt.images
    return images[0].key if images and length > 1 else None, sequence.token_ids[:length]


def simulate_requests(requests, config, has_recurrent_state=False, is_bidirectional=False):
    """Run `requests` to the end, check what each step reads, and return the scheduler and its outputs."""
    adapter = SimpleNamespace(
        has_recurrent_state=has_recurrent_state,
        get_kv_cache_specs=lambda: [SimpleNamespace(is_bidirectional=is_bidirectional)],
        get_state_bytes=lambda num_tokens: 0,
    )
    scheduler = Scheduler(config, adapter)
    scheduler.waiting.extend(create_sequence_groups(requests, config.block_size, has_recurrent_state))
    cache, outputs = {}, []

    def get_slot(sequence, index):
        return sequence.block_ids[index // config.block_size], index % config.block_size

    while scheduler.waiting or scheduler.running:
        output = scheduler.schedule()
        assert output.sequences
        for scheduled in output.sequences:
            for index in range(scheduled.start, scheduled.end):
                cache[get_slot(scheduled.sequence, index)] = get_prefix(scheduled.sequence, index + 1)
        for scheduled in output.sequences:
            sequence = scheduled.sequence
            for index in range(scheduled.end):
                assert cache[get_slot(sequence, index)] == get_prefix(sequence, index + 1)
            if has_recurrent_state:
                assert sequence.recurrent_state.get("prefix", (None, [])) == get_prefix(sequence, scheduled.start)
                sequence.recurrent_state["prefix"] = get_prefix(sequence, scheduled.end)
            assert not (is_bidirectional and sequence.prompt.images and 1 < scheduled.end < 4)
        num_logits = sum(scheduled.num_logits for scheduled in output.sequences)
        assert num_logits == sum(len(request.prompts) for request in output.sampled_requests)
        for request in output.sampled_requests:
            request.output_token_ids.append(1)
            request.is_finished = len(request.output_token_ids) == request.max_tokens
        scheduler.update_from_output(output)
        outputs.append(output)
    return scheduler, outputs


prompts = st.builds(
    create_prompt, st.lists(st.integers(0, 1), min_size=1, max_size=12), st.sampled_from([None, "a", "b"])
)


@settings(deadline=None, max_examples=80, derandomize=True)
@given(
    requests=st.lists(st.builds(FakeRequest, st.lists(prompts, min_size=1, max_size=2), st.integers(1, 8)), max_size=8),
    block_size=st.sampled_from([1, 4]),
    num_slots=st.sampled_from([48, 80, 400]),
    max_num_batched_tokens=st.sampled_from([1, 7, 100]),
    has_recurrent_state=st.booleans(),
    is_bidirectional=st.booleans(),
)
def test_every_token_reads_its_own_prefix_and_every_block_is_freed(
    requests, block_size, num_slots, max_num_batched_tokens, has_recurrent_state, is_bidirectional
):
    block_size = 1 if has_recurrent_state else block_size
    config = EngineConfig(num_slots // block_size, block_size, 3, max_num_batched_tokens=max_num_batched_tokens)
    scheduler, _ = simulate_requests(requests, config, has_recurrent_state, is_bidirectional)
    assert all(len(request.output_token_ids) == request.max_tokens for request in requests)
    assert scheduler.kv_cache_manager.block_pool.num_free_blocks == config.num_blocks


def test_short_request_is_not_blocked_by_a_long_prefill_or_a_huge_max_tokens():
    long_request = FakeRequest([create_prompt([0] * 200)], max_tokens=100)
    short_request = FakeRequest([create_prompt([1] * 5)], max_tokens=3)
    _, outputs = simulate_requests([long_request, short_request], EngineConfig(320, max_num_batched_tokens=32))
    assert [index for index, output in enumerate(outputs) if short_request in output.sampled_requests] == [0, 1, 2]
    assert max(output.num_tokens for output in outputs) <= 33


def test_concurrent_requests_compute_a_long_shared_prefix_once():
    requests = [FakeRequest([create_prompt([0] * 100 + [index])], max_tokens=1) for index in range(1, 5)]
    _, outputs = simulate_requests(requests, EngineConfig(1000, max_num_batched_tokens=32))
    assert sum(output.num_tokens for output in outputs) == 104


def test_recurrent_state_is_computed_once_for_a_shared_prompt():
    prompt = create_prompt([0] * 20, "a")
    requests = [FakeRequest([prompt], max_tokens=1) for _ in range(4)]
    _, outputs = simulate_requests(requests, EngineConfig(1000), has_recurrent_state=True)
    assert sum(output.num_tokens for output in outputs) == len(prompt.token_ids) + 3
