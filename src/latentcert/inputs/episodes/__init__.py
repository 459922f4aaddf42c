"""Reading episodes, in whatever form they were stored."""
