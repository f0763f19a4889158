"""Builds model requests within the context window and the budget."""
