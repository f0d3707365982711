"""Models of hardware that we lack. They price the engine's own graph and replay its traces; all is simulated."""
