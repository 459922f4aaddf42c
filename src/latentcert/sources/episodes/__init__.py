"""Episodes as people store them, all read into one type: `Episodes`."""
