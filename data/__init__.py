"""Files to documents, documents to tokens, and tokens to batches.

folders.py       which files a dataset has
formats.py       what each file is; tables.py finds a table's rows, and records.py their text
documents.py     all the files as one stream of documents; lists.py tells a sorted list
split.py         which text validates; text.py keeps both sides in the cache (cache.py)
tokenizer.py     text to ids and back
dataset.py       the tokens on disk, or those of nanoGPT (nanogpt.py)
batches.py       the rows of a step
baseline.py      the loss of counting n-grams (kneser_ney.py); overlap.py finds copied passages
"""

from .batches import train_batch, val_windows
from .dataset import Dataset, DataSettings, all_tokens, dataset_for, load_dataset, training_bytes
from .tokenizer import Tokenizer

__all__ = [
    "DataSettings", "Dataset", "Tokenizer", "all_tokens", "dataset_for", "load_dataset",
    "train_batch", "training_bytes", "val_windows",
]  # fmt: skip
