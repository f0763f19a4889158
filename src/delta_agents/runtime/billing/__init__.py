"""Holds and charges on accounts, and spend that no reported usage confirms."""
