"""The audit of what a learned world adds to the closure certificate."""
