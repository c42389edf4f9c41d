"""Tokenize a dataset ahead of training, which would otherwise do it at its start.

python prepare.py --dataset=corpus/ --tokenizer=bpe --vocab_size=8192
"""

from data import DataSettings, dataset_for
from nanokimi import start
from nanokimi.errors import plain_errors
from train import Settings

if __name__ == "__main__":
    with plain_errors():
        config = start.load(Settings, *start.command_line(Settings, __doc__))
        data = dataset_for(config.part(DataSettings))
        print(
            f"{len(data.train):,} training and {len(data.val):,} validation tokens, "
            f"with a vocabulary of {data.tokenizer.vocab_size:,}"
        )
