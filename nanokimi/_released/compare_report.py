from nanokimi.comparison.report import *  # noqa: F403
