"""The inference engine: scheduler, KV cache and model runner."""
