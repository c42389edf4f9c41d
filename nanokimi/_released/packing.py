from nanokimi.run.packing import *  # noqa: F403
