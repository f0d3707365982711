"""GGUF files: their headers, their parts, and their blocks of weights as floats or as tiles."""
