"""Drawing figures with Matplotlib. All sizes are in points."""
