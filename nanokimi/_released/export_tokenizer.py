from nanokimi.export.tokenizer import *  # noqa: F403
