"""The SQLite driver, for one machine."""
