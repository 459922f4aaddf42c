"""The road that every certificate travels: freeze, fit, unseal, score, decide, store."""
