"""Measures speed, against the machine's limits and against llama.cpp."""
