from nanokimi.comparison.trials import *  # noqa: F403
