"""The trainer: building a job from its config, and the loop that runs it."""
