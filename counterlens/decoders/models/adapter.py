"""The interface between the paged core and a model family."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from counterlens.decoders.attention.metadata import AttentionMetadata
from counterlens.decoders.models.loaded_model import LoadedModel


@dataclass(frozen=True)
class EncodedImage:
    """The vision encoder's output for one image.

    Attributes:
        placeholder: The text of the tokens that represent the image in a prompt.
        tensors: "features", of shape [image tokens, hidden size], and any other tensors that the family needs.
    """

    placeholder: str
    tensors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        """The total size of `tensors`."""
        return sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass(frozen=True)
class KVCacheSpec:
    """The paged cache of one attention layer.

    Attributes:
        num_kv_heads: The number of key/value heads.
        head_size: The size of each.
        device: The layer's device.
        shared_layer_index: The earlier layer whose cache this one reads, or None if it has its own.
        is_bidirectional: Whether an image token attends to its image's later tokens in this layer.
    """

    num_kv_heads: int
    head_size: int
    device: torch.device
    shared_layer_index: int | None = None
    is_bidirectional: bool = False


class ModelAdapter(LoadedModel):
    """Family-specific operations. The defaults suit a model that replaces placeholder tokens with image features.

    Args:
        model: The transformers model.
        processor: Its processor.
    """

    encoder_input_names: ClassVar[tuple[str, ...]] = ("pixel_values", "image_sizes")  # of `get_image_features`
    has_bidirectional_images: ClassVar[bool] = False  # whether an image token attends to its image's later tokens
    has_recurrent_state: ClassVar[bool] = False  # whether layers keep state in `AttentionMetadata.sequences`
    per_token_tensors: ClassVar[tuple[str, ...]] = ("features",)  # the tensors that are [..., image tokens, width]

    @property
    def supports_cuda_graphs(self) -> bool:
        """Whether a text-only `forward` never waits for the device, which capture requires."""
        text_config = self.model.config.get_text_config()
        if getattr(text_config, "num_experts", None):  # routing may read the expert counts on the host
            return False
        rope_parameters = str(getattr(text_config, "rope_parameters", ""))
        has_dynamic_rope = "dynamic" in rope_parameters or "longrope" in rope_parameters
        return not has_dynamic_rope and not getattr(self.model, "is_quantized", False)

    def preprocess(self, image: Image.Image, max_edge: int) -> Any:
        """Return the image processor's output for `image`, at a longest edge of `max_edge` pixels."""
        # The processor class has defaults, such as padding and tiling, that differ from its image processor's.
        kwargs = getattr(self.processor, "images_kwargs", {}) | self.image_resizer.get_processor_kwargs(max_edge)
        resized_image = self.image_resizer.resize(image, max_edge)
        return self.processor.image_processor([resized_image], return_tensors="pt", **kwargs)

    def get_placeholder(self, image_inputs: Any) -> str:
        """Return `EncodedImage.placeholder` for `image_inputs` from `preprocess`."""
        return self.processor.replace_image_token(image_inputs, 0)

    def encode(self, image_inputs: Any) -> dict[str, Tensor]:
        """Run the vision encoder on `image_inputs` from `preprocess`, and return `EncodedImage.tensors`."""
        inputs = BatchFeature({name: image_inputs[name] for name in self.encoder_input_names if name in image_inputs})
        features = self.model.get_image_features(**inputs.to(self.model.device, self.model.dtype)).pooler_output
        return {"features": torch.cat(list(features))}

    def encode_batch(self, batch: Sequence[Any]) -> list[dict[str, Tensor]]:
        """Return `encode`'s result for each item of `batch`. No tensor may be a view of another image's memory."""
        return [self.encode(image_inputs) for image_inputs in batch]

    def compute_position_ids(self, token_ids: Tensor, images: Sequence[EncodedImage]) -> Tensor:
        """Return the position ids, [..., 1, tokens], of the prompt `token_ids`, which contains `images`."""
        return torch.arange(len(token_ids))[None]

    def get_kv_cache_specs(self) -> list[KVCacheSpec | None]:
        """Return the cache of each decoder layer, or None for a layer without attention."""
        specs: list[KVCacheSpec | None] = []
        for layer in self.model.get_decoder().layers:
            attention = getattr(layer, "self_attn", None)
            if attention is None:
                specs.append(None)
                continue
            num_kv_heads = attention.k_proj.out_features // attention.head_dim
            device = next(layer.parameters()).device
            specs.append(KVCacheSpec(num_kv_heads, attention.head_dim, device, None, self.has_bidirectional_images))
        return specs

    def get_state_bytes(self, num_tokens: int) -> int:
        """Return the size of a sequence's recurrent state after `num_tokens`."""
        return 0

    def set_attention_implementation(self, name: str) -> None:
        """Make the language model use the attention function that is registered as `name`."""
        self.model.get_decoder().set_attn_implementation(name)

    def forward(
        self,
        token_ids: Tensor,
        position_ids: Tensor,
        image_mask: Tensor | None,
        image_tensors: dict[str, Tensor],
        attention_metadata: AttentionMetadata,
    ) -> Tensor:
        """Run the language model on one step's packed tokens, and return the hidden states, [tokens, hidden size].

        Args:
            token_ids: [tokens].
            position_ids: [..., 1, tokens].
            image_mask: [tokens], true for image tokens, or None if the step has none.
            image_tensors: The `per_token_tensors` of those tokens.
            attention_metadata: Passed to every layer.
        """
        decoder = self.model.get_decoder()
        embeddings = decoder.get_input_embeddings()(token_ids)
        if image_mask is not None:
            embeddings = embeddings.masked_scatter(image_mask[:, None], image_tensors["features"].to(embeddings))
        output = decoder(
            inputs_embeds=embeddings[None],
            position_ids=position_ids,
            use_cache=False,
            attention_metadata=attention_metadata,
            **self.get_extra_inputs(token_ids, image_mask, image_tensors),
        )
        return output.last_hidden_state[0]

    def get_extra_inputs(
        self, token_ids: Tensor, image_mask: Tensor | None, image_tensors: dict[str, Tensor]
    ) -> dict[str, Any]:
        """Return additional language model arguments for a step. The parameters are those of `forward`."""
        return {}

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits for `hidden_states` from `forward`."""
        return self.model.lm_head(hidden_states)
