"""Readers that turn an attachment's bytes into text."""
