"""CPU kernels that replace the forward methods of transformers' layers."""
