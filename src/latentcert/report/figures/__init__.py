"""Panels, for matplotlib and as SVG. Sizes are in points. Layout is by hand, so that each is drawn only once."""
