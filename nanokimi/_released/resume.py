from nanokimi.run.resume import *  # noqa: F403
