"""Scans of surfaces in the Cluster Haptic layout: acceleration and audio, reduced to spectra."""
