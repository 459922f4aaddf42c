"""Synthetic systems for the execution certificate."""
