"""Batches: many goals for one agent under one ceiling."""
