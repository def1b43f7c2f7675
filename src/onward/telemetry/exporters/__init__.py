"""Exporters. Each imports its library when it is made, not when this package is."""
