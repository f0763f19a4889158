"""The files that `delta-agents batch` reads and writes."""
