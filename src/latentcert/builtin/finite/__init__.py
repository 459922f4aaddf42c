"""Finite worlds, given by a transition table."""
