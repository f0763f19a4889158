"""Hooks, guardrails, output validators and contextual approvals, as pipeline extensions."""
