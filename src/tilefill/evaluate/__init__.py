"""Measures of quality: perplexity on a text, and accuracy on tasks."""
