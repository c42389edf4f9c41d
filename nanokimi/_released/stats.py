from nanokimi.comparison.stats import *  # noqa: F403
