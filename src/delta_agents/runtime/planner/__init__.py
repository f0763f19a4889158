"""Chooses a task's next step."""
