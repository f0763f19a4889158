"""Changes that callers request: mail, control of tasks, batch items and erasure."""
