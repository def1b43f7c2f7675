"""Schedules of the learning rate. They count iterations."""

from onward.optim.schedules import WarmupCosineLR

__all__ = ["WarmupCosineLR"]
