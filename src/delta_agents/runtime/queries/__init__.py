"""Reads stored state for callers."""
