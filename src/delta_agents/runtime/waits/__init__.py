"""Waits that end without an operator."""
