"""The arithmetic of a comparison: which rate to try next, and what the seeds' losses show.

A run that diverged has an infinite loss.
"""

import math
from functools import cache
from itertools import pairwise
from statistics import mean, stdev
from typing import Any

import numpy as np

FALSE_ALARMS = 0.05  # for a whole table, however many rows it has
Curve = dict[float, float]  # the final loss at each learning rate


def best_rate(curve: Curve) -> float:
    return min(sorted(curve), key=curve.__getitem__)


def next_rate(curve: Curve) -> float:
    """Widen, in growing strides, while the best rate is at an end. Then halve the gaps by it."""
    best, stride = best_rate(curve), 2 ** min(3, max(1, len(curve) - 1))
    if best == min(curve):
        rate = best / stride
    elif best == max(curve):
        rate = best * stride
    else:
        gaps = [(best in (a, b) and b / a > 1.2, b / a, a) for a, b in pairwise(sorted(curve))]
        _, ratio, low = max(gaps)
        rate = low * ratio**0.5
    return float(f"{rate:.3g}")


def is_bracketed(curve: Curve) -> bool:
    """Were rates within a factor of 2 tried on both sides of the best?"""
    ratios = [rate / best_rate(curve) for rate in curve]
    return any(0.49 < r < 1 for r in ratios) and any(1 < r < 2.04 for r in ratios)


@cache
def student_t(confidence: float, df: int) -> float:
    """The t with P(|T| < t) = confidence. The angle atan(T / sqrt(df)) has density cos^(df - 1)."""
    edges = np.linspace(0, math.pi / 2, 20001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (df - 1)))
    return df**0.5 * math.tan(np.interp(confidence * mass[-1], mass, edges))


def paired(losses: list[float], baseline: list[float], rivals: int = 1) -> dict[str, Any]:
    """The mean difference, seed by seed. The baseline's rivals share the false alarms."""
    for who, runs in [("", losses), ("the baseline ", baseline)]:
        if failed := runs.count(math.inf):
            return {"verdict": f"{who}diverged on {failed} of {len(runs)} seeds"}
    differences = [a - b for a, b in zip(losses, baseline)]
    middle, n = mean(differences), len(differences)
    if n < 2:
        return {"difference": middle, "verdict": "one seed cannot tell"}
    margin = student_t(1 - FALSE_ALARMS / rivals, n - 1) * stdev(differences) / n**0.5
    verdict = "no clear difference" if abs(middle) <= margin else ("worse", "better")[middle < 0]
    return dict(difference=middle, interval=[middle - margin, middle + margin], verdict=verdict)


def cost_to_reach(target: float, losses: list[float], costs: list[float]) -> float | None:
    """Where ever longer runs first pass a loss, taking it as linear in log(cost) between two."""
    for (above, cheap), (below, dear) in pairwise(zip(losses, costs)):
        if math.inf > above > target >= below:
            return cheap * (dear / cheap) ** ((above - target) / (above - below))
    return None
