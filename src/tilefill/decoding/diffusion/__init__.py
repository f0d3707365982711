"""Masked-diffusion decoding: a canvas of masks that each pass fills in a little more."""
