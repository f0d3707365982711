"""Training small additions to a frozen model."""
