"""Showing a stored run: as a page, figures, tables and a terminal summary."""
