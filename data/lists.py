"""Whether some lines are a sorted list, whose order a model must not learn."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby, pairwise

FEWEST = 15  # steps in order, since fewer may be so by chance
ARTICLE = re.compile(r"^(the|an?) ")


def is_sorted(lines: Iterable[str]) -> bool:
    """From either end of the alphabet: as they stand, as titles are, or as people by surname."""
    plain = [letters_of(line) for line, _ in groupby(filter(None, map(str.strip, lines)))]
    titles = [ARTICLE.sub("", line) for line in plain]
    surnames = [line.rpartition(" ")[2] for line in plain]
    return any(map(is_in_order, (plain, titles, surnames)))


def letters_of(line: str) -> str:
    """Without case and accents. Without digits too, or any log and numbered verse would count."""
    letters = unicodedata.normalize("NFKD", line.casefold())
    return re.sub(r"[\d\u0300-\u036f]", "", letters) or line


def is_in_order(keys: list[str]) -> bool:
    rises = sum(first < second for first, second in pairwise(keys))
    falls = sum(first > second for first, second in pairwise(keys))
    return max(rises, falls) >= max(FEWEST, 0.85 * (rises + falls), len(keys) / 2)
