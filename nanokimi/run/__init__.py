"""A run's folder: the log, the checkpoints, resuming and the plots."""

from nanokimi.run.metrics import model_metrics
from nanokimi.run.run import Run
from nanokimi.settings import Config

__all__ = ["Config", "Run", "model_metrics"]
