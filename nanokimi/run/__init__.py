"""A run's folder: the log, the checkpoints, resuming and the plots."""

from nanokimi.run.run import Run

__all__ = ["Run"]
