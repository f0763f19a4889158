"""Conversation data that persists across tasks: turns, handoffs, state and notices."""
