from nanokimi.run.checkpoint import *  # noqa: F403
