"""Tables of tasks, their journals and the rows that belong to them."""
