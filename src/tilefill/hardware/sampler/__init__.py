"""d-PLENA's sampler, instruction by instruction. See docs/sim-sampler.md."""
