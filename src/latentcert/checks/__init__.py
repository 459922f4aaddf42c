"""A check, its interval, a verdict and its reason; and the ridge regression and resampling behind them."""
