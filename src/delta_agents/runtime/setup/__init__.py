"""Per-task instructions, toolsets and resources."""
