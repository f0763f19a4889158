"""Earlier turns of a conversation: loading, import and export."""
