"""Training a LoRA adapter that makes a left-to-right model decode by diffusion. docs/adapt.md has the method."""
