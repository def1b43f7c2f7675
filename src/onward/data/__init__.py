"""Batches and randomness that are derived from a position, and so can be found again."""
