"""From a model's name and the load options to a running engine."""
