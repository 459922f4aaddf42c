"""The pipeline of every certificate: freeze, fit, unseal, score, decide, store."""
