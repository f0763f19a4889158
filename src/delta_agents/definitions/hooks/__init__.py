"""Hooks and guardrails, as users declare them."""
