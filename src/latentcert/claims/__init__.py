"""From checks to verdicts."""
