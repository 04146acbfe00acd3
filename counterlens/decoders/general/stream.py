"""Runs one prompt through a transformers model, one token at a time."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, Cache

from counterlens.decoders.general.input_processor import ModelInputs
from counterlens.runtime.caches import MIB, MemoryCache

_PIXEL_INPUT_NAMES = ("pixel_values", "pixel_values_images", "image_patches")
_ENCODER_OUTPUTS = "mm_encoder_outputs"
_ENCODER_CACHE_BYTES = 128 * MIB
_PREFILL_CACHE_BYTES = 512 * MIB


@dataclass
class Stream:
    """The state of transformers' decoding loop for one sequence.

    Attributes:
        model: The module that generates. For a wrapper such as BLIP-2, it is the language model.
        input_ids: The tokens so far, [1, tokens].
        model_kwargs: The cache, positions and masks for the next step.
        logits: The logits of the next token, [vocabulary].
    """

    model: Any
    input_ids: Tensor
    model_kwargs: dict[str, Any]
    logits: Tensor

    def append_token(self, token_id: int) -> None:
        """Run the model on `token_id`, and update `logits`."""
        self.input_ids = torch.cat([self.input_ids, self.input_ids.new_tensor([[token_id]])], dim=1)
        self.run_forward_pass(next_sequence_length=1)

    def run_forward_pass(self, **step_options: Any) -> None:
        """Run one step of the decoding loop. `step_options` go to `prepare_inputs_for_generation`."""
        inputs = self.model.prepare_inputs_for_generation(self.input_ids, **step_options, **self.model_kwargs)
        outputs = self.model(**inputs, return_dict=True)
        self.model_kwargs = self.model._update_model_kwargs_for_generation(
            outputs, self.model_kwargs, is_encoder_decoder=self.model.config.is_encoder_decoder
        )
        self.logits = outputs.logits[0, -1].to(torch.float32, copy=True)

    def fork(self) -> Stream:
        """Return a stream that continues independently of this one. Only the cache is updated in place."""
        model_kwargs = dict(self.model_kwargs, cache=copy.deepcopy(self.model_kwargs.get("cache")))
        return Stream(self.model, self.input_ids, model_kwargs, self.logits)


class StreamFactory:
    """Prefills streams on `model`. It caches the vision encoder's outputs, and the streams of recent prompts."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._encoder_outputs: MemoryCache[Any] = MemoryCache(_ENCODER_CACHE_BYTES)
        self._prefilled_streams: MemoryCache[Stream] = MemoryCache(_PREFILL_CACHE_BYTES)

    def create_stream(self, inputs: ModelInputs) -> Stream:
        """Return a stream whose `logits` are those of the first token after `inputs`."""
        key = inputs.image_key, tuple(inputs.token_ids)
        stream = self._prefilled_streams.get(key)
        if stream is None:
            stream = self._prefill(inputs)
            self._prefilled_streams.put(key, stream, _count_tensor_bytes([stream.model_kwargs, stream.logits]))
        return stream.fork()

    def clear_caches(self) -> None:
        """Empty both caches."""
        self._encoder_outputs.clear()
        self._prefilled_streams.clear()

    def _prefill(self, inputs: ModelInputs) -> Stream:
        """Let the model's own `generate` prepare the positions, masks and cache, and take over its loop."""
        tensors = dict(BatchFeature(inputs.tensors).to(self._model.device, self._model.dtype))
        encoder_outputs = self._encoder_outputs.get(inputs.image_key)
        if encoder_outputs is not None:
            tensors = {name: value for name, value in tensors.items() if name not in _PIXEL_INPUT_NAMES}
            tensors[_ENCODER_OUTPUTS] = dict(encoder_outputs)
        streams = []

        def capture_stream(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Tensor:
            streams.append(Stream(model, input_ids, model_kwargs, torch.empty(0)))
            return input_ids

        self._model.generate(
            **tensors,
            custom_generate=capture_stream,
            max_new_tokens=1,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            cache_implementation=None,
        )
        (stream,) = streams
        encoder_outputs = stream.model_kwargs.get(_ENCODER_OUTPUTS)
        if encoder_outputs:
            self._encoder_outputs.put(inputs.image_key, dict(encoder_outputs), _count_tensor_bytes(encoder_outputs))
        stream.run_forward_pass(is_first_iteration=True)
        return stream


def _count_tensor_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, Cache):
        return _count_tensor_bytes([vars(value), *map(vars, getattr(value, "layers", []))])
    if isinstance(value, dict):
        return _count_tensor_bytes(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_count_tensor_bytes, value))
    return 0
