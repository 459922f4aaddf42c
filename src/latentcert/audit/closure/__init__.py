"""The audit of a closure certificate."""
