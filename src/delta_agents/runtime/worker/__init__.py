"""Claims tasks and performs their I/O."""
