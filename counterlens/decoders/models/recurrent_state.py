"""Runs transformers' recurrent layers on a packed step, with each sequence's own state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


class RecurrentStateCache:
    """The part of transformers' `Cache` that recurrent layers use, over one state dict for each row of a batch.

    Tensors are replaced and never updated in place.

    Args:
        states: The state of each sequence in the batch. Either all of them have run the layer before, or none has.
    """

    def __init__(self, states: Sequence[dict[Any, Any]]) -> None:
        self._states = states

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the last inputs of a convolution, [batch, ..., kernel size], or None before the first step."""
        return self._gather(("conv", layer_idx, state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int, conv_kernel_size: int) -> Tensor:
        """Return `inputs` after the previous ones, and keep the last `conv_kernel_size` of them."""
        previous_inputs = self.get_conv_state(layer_idx, state_idx)
        if previous_inputs is not None:
            inputs = torch.cat([previous_inputs, inputs], dim=-1)
        # A negative padding crops.
        self._scatter(("conv", layer_idx, state_idx), pad(inputs, (conv_kernel_size - inputs.shape[-1], 0)))
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the state of a linear attention layer, or None before the first step."""
        return self._gather(("recurrent", layer_idx, state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        """Replace the state of a linear attention layer with `state`."""
        self._scatter(("recurrent", layer_idx, state_idx), state)

    def is_recording_past(self, layer_idx: int) -> bool:
        """Return True, which makes a layer call `update_conv_state` instead of writing to the state in place."""
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        """Return 0, since no step is ever rolled back."""
        return 0

    def _gather(self, key: tuple[str, int, int]) -> Tensor | None:
        if key not in self._states[0]:
            return None
        return torch.stack([state[key] for state in self._states])

    def _scatter(self, key: tuple[str, int, int], batch: Tensor) -> None:
        for state, row in zip(self._states, batch, strict=True):
            state[key] = row


def run_recurrent_layer(
    forward: Callable[..., Tensor], sequences: Sequence[tuple[dict[Any, Any], slice]], *packed_inputs: Tensor
) -> Tensor:
    """Return the output of a recurrent layer for a packed step, [1, tokens, hidden size].

    The sequences that are decoding run as one batch. Each of the others runs alone, since their lengths differ.

    Args:
        forward: The layer's own `forward`, which takes `packed_inputs` and the keyword `cache`.
        sequences: Each sequence's state, and the slice of its tokens in the step.
        packed_inputs: The hidden states and any other per-token inputs, each [1, tokens, ...].
    """
    outputs = torch.empty_like(packed_inputs[0])
    has_run_key = "has_run", id(forward)
    decoding_states = []
    decoding_indices = []
    for state, tokens in sequences:
        if tokens.stop - tokens.start == 1 and has_run_key in state:
            decoding_states.append(state)
            decoding_indices.append(tokens.start)
        else:
            state[has_run_key] = True
            sequence_inputs = [inputs[:, tokens] for inputs in packed_inputs]
            outputs[:, tokens] = forward(*sequence_inputs, cache=RecurrentStateCache([state]))
    if decoding_states:
        batch_inputs = [inputs[0, decoding_indices].unsqueeze(1) for inputs in packed_inputs]
        outputs[0, decoding_indices] = forward(*batch_inputs, cache=RecurrentStateCache(decoding_states))[:, 0]
    return outputs
