"""Runs decoders on a back end: merges their steps into passes, and owns the KV pages and the prefix cache."""
