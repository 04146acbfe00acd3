"""The engine core for any image-text-to-text model, on the model's own forward pass and cache."""
