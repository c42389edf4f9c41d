"""Text to tokens (sources.py, tokenizer.py, dataset.py) and tokens to batches (batches.py)."""

from .dataset import Dataset, dataset_for, load_dataset
from .tokenizer import Tokenizer

__all__ = ["Dataset", "Tokenizer", "dataset_for", "load_dataset"]
