"""Weights on disk: hub references, safetensors, GGUF, LoRA merging, packed folders and their cache."""
