"""Workloads. Each public coroutine takes a `Job`, checks its results and emits samples."""
