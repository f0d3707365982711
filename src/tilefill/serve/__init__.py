"""The OpenAI-compatible server and its page. docs/server.md describes the routes."""
