"""Fusion of the linear layers that share an input, and of the operators around them. Used on CPUs and GPUs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from counterlens.decoders.kernels.linear import LinearKernel

# These classes compute weight · x / rms(x). Gemma's, for example, does not.
RMS_NORM_CLASSES = {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}
RMS_NORM_CLASSES |= {"Qwen2_5_VLRMSNorm", "Qwen3VLTextRMSNorm", "Qwen3VLMoeTextRMSNorm"}
_FUSED_LAYER_NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class FusedLinear:
    """Replaces the forward methods of linear `layers` that share an input, so that they are one product.

    Attributes:
        kernel: Computes the concatenated outputs. The caller sets it.
    """

    kernel: LinearKernel

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers
        self._output_sizes = [layer.out_features for layer in layers]
        self._inputs: Tensor | None = None
        self._unread_outputs: dict[int, Tensor] = {}
        for index, layer in enumerate(layers):
            layer.forward = partial(self._get_layer_output, index) if len(layers) > 1 else self

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the concatenated outputs of the layers for `inputs`."""
        return self.kernel(inputs)

    def pop_parameters(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Return the concatenated weight and bias as `dtype`, and free the layers' own."""
        weight = torch.cat([layer.weight.data for layer in self.layers]).to(dtype)
        bias = None
        if any(layer.bias is not None for layer in self.layers):
            biases = [
                weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias.data for layer in self.layers
            ]
            bias = torch.cat(biases).to(dtype)
        self.free_parameters(dtype)
        return weight, bias

    def free_parameters(self, dtype: torch.dtype) -> None:
        """Replace the layers' weights with empty ones of `dtype`, from which transformers reads the model's dtype."""
        for layer in self.layers:
            layer.weight = nn.Parameter(layer.weight.new_empty(0, dtype=dtype), requires_grad=False)
            layer.bias = None

    def _get_layer_output(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._unread_outputs:
            self._inputs = inputs
            self._unread_outputs = dict(enumerate(self(inputs).split_with_sizes(self._output_sizes, -1)))
        output = self._unread_outputs.pop(index)
        if not self._unread_outputs:
            self._inputs = None
        return output


def group_linear_layers(module: nn.Module) -> Iterator[list[Any]]:
    """Yield the linear children of `module`, grouped by their input."""
    layers = {name: child for name, child in module.named_children() if type(child) is nn.Linear}
    for names in _FUSED_LAYER_NAMES:
        if layers.keys() >= set(names) and len({layers[name].in_features for name in names}) == 1:
            yield [layers.pop(name) for name in names]
    for layer in layers.values():
        yield [layer]


def is_silu_mlp(module: Any, fused: FusedLinear) -> bool:
    """Return whether `module` computes down_proj(silu(gate_proj(x)) · up_proj(x)), with `fused` as its first part."""
    is_known_class = type(module).__name__.startswith(("Llama", "Mistral", "Qwen"))
    activation_name = type(getattr(module, "act_fn", None)).__name__
    return is_known_class and len(fused.layers) == 2 and activation_name == "SiLUActivation"
