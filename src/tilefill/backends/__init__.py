"""Devices that run a graph. Each is one module that passes the shared suite in tests/backends."""
