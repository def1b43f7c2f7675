"""Writing a run's state durably, and reading it back without running any code."""
