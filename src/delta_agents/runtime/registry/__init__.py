"""Resolved agents, their built-in functions and their cost estimates."""
