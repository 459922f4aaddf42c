"""Ridge maps, charts, probes, scores and resampling, in float64."""
