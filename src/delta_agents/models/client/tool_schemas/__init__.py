"""Adapting tool schemas and call arguments to what a provider accepts."""
