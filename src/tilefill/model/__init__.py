"""`load` and `Model`: the public face."""
