"""The task execution loop and its supporting components."""
