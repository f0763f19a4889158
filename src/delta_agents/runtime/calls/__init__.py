"""Checks and admits calls of actions, tools and built-in functions."""
