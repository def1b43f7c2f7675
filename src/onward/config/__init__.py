"""Configs: typed sections, lazy calls, files and overrides. Nothing here imports torch."""
