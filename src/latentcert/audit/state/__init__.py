"""The checks on the state, for any certificate that predicts it."""
