"""Weights on disk: hub references, safetensors, LoRA merging, packed folders and their cache."""
