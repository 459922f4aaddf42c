"""Where data comes from. A built-in world yields the same dataset as a user's files."""
