"""Calls to OpenAI-compatible endpoints, and the log of their replies."""
