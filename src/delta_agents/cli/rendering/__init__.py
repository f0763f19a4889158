"""Formats records for the terminal."""
