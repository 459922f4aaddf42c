"""Panels as SVG. Sizes are in points, and each panel is laid out by hand so that it is drawn only once."""
