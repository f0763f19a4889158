"""Replaying a stored task on a scratch engine, in which no action can run."""
