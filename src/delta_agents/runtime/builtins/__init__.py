"""The tools that the engine itself offers to models, one feature per module."""
