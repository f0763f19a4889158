"""Where the values in a call came from, according to the journal."""
