"""Notifies a URL when an operator's decision is required."""
