"""The built-in worlds and data sets, each with its presets. They yield the same parts as a user's files."""
