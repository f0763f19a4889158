"""Streams of a task tree: its events, its text and its partial answers, in one order."""
