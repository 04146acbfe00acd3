"""Gemma 3 and Gemma 4."""

from typing import Any, ClassVar

from torch import Tensor

from counterlens.decoders.attention.metadata import AttentionMetadata
from counterlens.decoders.models.adapter import KVCacheSpec, ModelAdapter


class Gemma3Adapter(ModelAdapter):
    """Gemma 3, whose attention within an image is bidirectional."""

    has_bidirectional_images = True


class Gemma4Adapter(ModelAdapter):
    """Gemma 4, whose layers differ in head size, and may share a cache or have embeddings of their own."""

    encoder_input_names = ("pixel_values", "image_position_ids")
    bidirectional_layer_types: ClassVar[tuple[str, ...]] = ("sliding_attention",)

    def get_kv_cache_specs(self) -> list[KVCacheSpec | None]:
        decoder = self.model.get_decoder()
        config = decoder.config
        owner_indices: dict[str, int] = {}  # by layer type, the last layer that computes keys and values
        specs: list[KVCacheSpec | None] = []
        for index, layer in enumerate(decoder.layers):
            attention = layer.self_attn
            if not attention.is_kv_shared_layer:
                owner_indices[attention.layer_type] = index
            is_bidirectional_type = attention.layer_type in self.bidirectional_layer_types
            spec = KVCacheSpec(
                num_kv_heads=config.num_attention_heads // attention.num_key_value_groups,
                head_size=attention.head_dim,
                device=next(layer.parameters()).device,
                shared_layer_index=owner_indices[attention.layer_type] if attention.is_kv_shared_layer else None,
                is_bidirectional=is_bidirectional_type and config.use_bidirectional_attention == "vision",
            )
            specs.append(spec)
        return specs

    def forward(
        self,
        token_ids: Tensor,
        position_ids: Tensor,
        image_mask: Tensor | None,
        image_tensors: dict[str, Tensor],
        attention_metadata: AttentionMetadata,
    ) -> Tensor:
        if image_mask is not None:  # an image token has the per-layer embeddings of the padding token
            token_ids = token_ids.masked_fill(image_mask, self.model.config.text_config.pad_token_id)
        return super().forward(token_ids, position_ids, image_mask, image_tensors, attention_metadata)

    def get_extra_inputs(
        self, token_ids: Tensor, image_mask: Tensor | None, image_tensors: dict[str, Tensor]
    ) -> dict[str, Any]:
        decoder = self.model.get_decoder()
        if not getattr(decoder, "hidden_size_per_layer_input", 0):
            return {}
        return {"per_layer_inputs": decoder.get_per_layer_inputs(token_ids[None])}

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = super().compute_logits(hidden_states)
        soft_cap = self.model.config.text_config.final_logit_softcapping
        return logits if soft_cap is None else (logits / soft_cap).tanh() * soft_cap


class Gemma4UnifiedAdapter(Gemma4Adapter):
    """The Gemma 4 without a vision encoder. Its forward pass in transformers is bidirectional in every layer."""

    bidirectional_layer_types = ("sliding_attention", "full_attention")
