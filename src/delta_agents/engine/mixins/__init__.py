"""The public methods of `Delta`, one topic per module."""
