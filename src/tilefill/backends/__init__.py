"""Devices that run a graph. Each passes the shared suite in tests/backends."""
