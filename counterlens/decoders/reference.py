"""Computes log-probabilities with one uncached forward pass, as the reference for both engine cores."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature

_TOKEN_TYPE_NAMES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


@torch.inference_mode()
def compute_uncached_logprobs(model: Any, prompt_inputs: Mapping[str, Any], output_token_ids: Sequence[int]) -> Tensor:
    """Return the log-probabilities at each output position, [len(output_token_ids), vocabulary].

    Args:
        model: The transformers model, which computes its own masks and positions.
        prompt_inputs: Its processor's output for the prompt.
        output_token_ids: The tokens that follow the prompt.
    """
    inputs = dict(BatchFeature(dict(prompt_inputs)).to(model.device, model.dtype))
    appended_ids = torch.tensor([output_token_ids[:-1]], dtype=torch.long, device=model.device)
    if model.config.is_encoder_decoder:
        generation_config = model.generation_config
        start_id = generation_config.decoder_start_token_id
        start_ids = appended_ids.new_tensor([[generation_config.bos_token_id if start_id is None else start_id]])
        decoder_prompt_ids = inputs.pop("decoder_input_ids", start_ids[:, :0])
        inputs.pop("decoder_attention_mask", None)
        inputs["decoder_input_ids"] = torch.cat([start_ids, decoder_prompt_ids, appended_ids], dim=1)
    else:
        for name, values in _create_appended_inputs(model, inputs, appended_ids).items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], values], dim=1)
    logits = model(**inputs, use_cache=False).logits
    return logits[0, -len(output_token_ids) :].float().log_softmax(-1).cpu()


def _create_appended_inputs(model: Any, inputs: dict[str, Any], appended_ids: Tensor) -> dict[str, Tensor]:
    appended_inputs = {"input_ids": appended_ids, "attention_mask": torch.ones_like(appended_ids)}
    appended_inputs |= dict.fromkeys(_TOKEN_TYPE_NAMES, torch.zeros_like(appended_ids))
    if model.config.model_type == "paligemma":  # its token types mark the output, not the images
        appended_inputs["token_type_ids"] = torch.ones_like(appended_ids)
    for name in ("cross_attention_mask", "image_attention_mask"):  # the output sees what the last prompt token sees
        if name in inputs:
            appended_inputs[name] = inputs[name][:, -1:].repeat_interleave(appended_ids.shape[1], dim=1)
    return appended_inputs
