"""Spans, metrics and their journal. Loads only the standard library."""
