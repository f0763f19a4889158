"""Writes changes of state atomically."""
