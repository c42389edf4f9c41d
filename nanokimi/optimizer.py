"""The top-level optimizer.py under the name that its classes have, for unpickling them."""

import sys

from nanokimi.loader import top_level

sys.modules[__name__] = top_level("optimizer")
