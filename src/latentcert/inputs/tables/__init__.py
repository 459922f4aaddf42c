"""Reading a table, however it was saved."""
