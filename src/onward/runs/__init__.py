"""The run directory: its format, its lock, its attempts and the list of its checkpoints."""
