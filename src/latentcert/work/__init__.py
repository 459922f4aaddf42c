"""The one `map`: its cache, its workers and its progress."""
