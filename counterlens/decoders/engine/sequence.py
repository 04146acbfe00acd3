"""The scheduler's view of a request: one sequence for each stream."""

import copy
import hashlib
from array import array
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

from counterlens.decoders.engine.input_processor import ProcessedPrompt
from counterlens.decoders.engine.request import Request


class Sequence:
    """The tokens of one stream, and the KV cache blocks that hold them.

    Args:
        prompt: The stream's prompt.
        block_size: The number of tokens in a block.

    Attributes:
        token_ids: The prompt and the output so far, without draft tokens.
        block_hashes: For each full block of `token_ids`, a hash of all tokens and images up to its end.
        block_ids: The block table.
        num_computed_tokens: The number of leading tokens whose keys and values are in the blocks.
        num_cached_blocks: The number of leading blocks that have been offered to the prefix cache.
        recurrent_state: Owned by the model's recurrent layers, if it has any.
        snapshot_lengths: The token counts at which `recurrent_state` is saved for other sequences.
    """

    def __init__(self, prompt: ProcessedPrompt, block_size: int) -> None:
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.block_hashes: list[bytes] = []
        self.snapshot_lengths: list[int] = []
        # A prompt ends in text, so later position ids continue from its last one. M-RoPE has three rows.
        self.position_ids = prompt.position_ids.flatten(0, -2).numpy()
        self.position_offsets = self.position_ids[:, -1] - (len(prompt.token_ids) - 1)
        self._block_size = block_size
        self._image_keys_by_block: dict[int, str] = defaultdict(str)
        for image in prompt.images:
            self._image_keys_by_block[int(image.token_indices[0]) // block_size] += image.key
        self.append_tokens(prompt.token_ids)
        self.reset()

    def reset(self) -> None:
        """Forget what was computed. The caller has released `block_ids`."""
        self.block_ids = array("i")
        self.num_computed_tokens = 0
        self.num_cached_blocks = 0
        self.recurrent_state: dict[Any, Any] = {}

    def fork(self) -> Self:
        """Return a copy that has the same tokens and no blocks."""
        child = copy.copy(self)
        child.token_ids = self.token_ids.copy()
        child.block_hashes = self.block_hashes.copy()
        child.reset()
        return child

    def append_tokens(self, token_ids: list[int]) -> None:
        """Append `token_ids`, and hash the blocks that they fill."""
        self.token_ids.extend(token_ids)
        for block_index in range(len(self.block_hashes), len(self.token_ids) // self._block_size):
            start = block_index * self._block_size
            content = array("i", self.token_ids[start : start + self._block_size]).tobytes()
            parent_hash = self.block_hashes[-1] if self.block_hashes else bytes(16)
            image_keys = self._image_keys_by_block.get(block_index, "").encode()
            self.block_hashes.append(hashlib.blake2b(parent_hash + content + image_keys, digest_size=16).digest())


@dataclass(eq=False)
class SequenceGroup:
    """A `request` and its `sequences`, which are scheduled and preempted together."""

    request: Request
    sequences: list[Sequence]

    def append_output_tokens(self) -> None:
        """Append to each sequence the request's output tokens that it lacks."""
        for sequence in self.sequences:
            num_output_tokens = len(sequence.token_ids) - len(sequence.prompt.token_ids)
            sequence.append_tokens(self.request.output_token_ids[num_output_tokens:])


def create_sequence_groups(requests: list[Request], block_size: int, has_recurrent_state: bool) -> list[SequenceGroup]:
    """Return a group for each of `requests`. A prompt that several of them share is hashed once."""
    templates: dict[ProcessedPrompt, Sequence] = {}
    for request in requests:
        for prompt in request.prompts:
            if prompt not in templates:
                templates[prompt] = Sequence(prompt, block_size)
                if has_recurrent_state and prompt.images:
                    templates[prompt].snapshot_lengths.append(int(prompt.images[-1].token_indices[-1]) + 1)
            elif has_recurrent_state and len(prompt.token_ids) - 1 not in templates[prompt].snapshot_lengths:
                templates[prompt].snapshot_lengths.append(len(prompt.token_ids) - 1)
    groups = [SequenceGroup(request, [templates[prompt].fork() for prompt in request.prompts]) for request in requests]
    for group in groups:
        group.append_output_tokens()
    return groups
