"""LoRA adapters and prompt embeddings in host memory, for routers and workers."""
