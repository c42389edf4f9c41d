from nanokimi.run.report import *  # noqa: F403
