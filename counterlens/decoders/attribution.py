"""The attention contribution of each prompt token to an output, as in section 2.3 of the RED paper."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.engine.engine import Engine
from counterlens.decoders.engine.input_processor import ProcessedPrompt
from counterlens.decoders.engine.kv_cache_manager import KVCacheManager
from counterlens.decoders.engine.model_runner import ModelRunner
from counterlens.decoders.engine.scheduler import ScheduledSequence
from counterlens.decoders.engine.sequence import Sequence as TokenSequence
from counterlens.decoders.messages import Prompt
from counterlens.decoders.models.adapter import ModelAdapter
from counterlens.errors import SetupError
from counterlens.runtime.compute_thread import run_on_compute_thread


def compute_contributions(engine: Engine, prompt: Prompt, output_token_ids: Sequence[int]) -> tuple[list[int], Tensor]:
    """Return the token ids of `prompt`, and the contribution of each to `output_token_ids`.

    A contribution is ‖α · z · W_OV‖ at the middle layer, summed over the heads and the output tokens.
    """
    adapter = engine.adapter
    if not isinstance(adapter, ModelAdapter) or not any(adapter.get_kv_cache_specs()):
        raise SetupError(f"model {engine.name}: attention contributions need the fast engine's paged attention")
    if getattr(adapter.model.config.get_text_config(), "sliding_window", None):
        raise SetupError(f"model {engine.name}: attention contributions are not supported with a sliding window")
    processed_prompt = engine.input_processor.process(prompt)
    contributions = run_on_compute_thread(lambda: _run_with_hook(adapter, processed_prompt, output_token_ids))
    return processed_prompt.token_ids, contributions


@torch.inference_mode()
def _run_with_hook(adapter: ModelAdapter, prompt: ProcessedPrompt, output_token_ids: Sequence[int]) -> Tensor:
    token_ids = [*prompt.token_ids, *output_token_ids[:-1]]  # the last token is predicted, and is never an input
    config = EngineConfig(num_blocks=1, block_size=len(token_ids))
    sequence = TokenSequence(prompt, config.block_size)
    KVCacheManager(config, adapter).allocate_slots(sequence, len(token_ids))
    attention_layers = [index for index, spec in enumerate(adapter.get_kv_cache_specs()) if spec]
    contributions = []

    def record_contribution(module: Any, query: Tensor, key: Tensor, value: Tensor) -> None:
        if module.layer_idx == attention_layers[len(attention_layers) // 2]:
            tensors = query[len(prompt.token_ids) - 1 :], key, value
            contributions.append(compute_attention_contribution(module, *(t.transpose(0, 1) for t in tensors)))

    ModelRunner(adapter, config).execute_model([ScheduledSequence(sequence, 0, token_ids, 0)], record_contribution)
    return contributions[0][: len(prompt.token_ids)].float().cpu()


def compute_attention_contribution(module: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return each key's contribution, [tokens], to the output of the attention `module`.

    `queries`, `keys` and `values` are [heads, tokens, head_size]. `queries` covers only the last tokens.
    """
    num_heads, num_queries, head_size = queries.shape
    num_keys = keys.shape[1]
    keys = keys.repeat_interleave(num_heads // len(keys), dim=0)
    values = values.repeat_interleave(num_heads // len(values), dim=0)
    is_future = torch.ones(num_queries, num_keys, dtype=torch.bool, device=keys.device).triu(num_keys - num_queries + 1)
    attention_weights = (queries @ keys.mT * module.scaling).masked_fill(is_future, -torch.inf).softmax(-1)
    output_bias = module.o_proj(values.new_zeros(1, num_heads * head_size))
    contributions = keys.new_zeros(num_keys)
    for head_index in range(num_heads):
        head_values = values.new_zeros(num_keys, num_heads, head_size)
        head_values[:, head_index] = values[head_index]
        head_outputs = module.o_proj(head_values.flatten(1)) - output_bias
        contributions += attention_weights[head_index].sum(0) * head_outputs.norm(dim=-1)
    return contributions
