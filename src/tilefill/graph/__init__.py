"""A model as plain data, and the fused ops that it lowers to."""
