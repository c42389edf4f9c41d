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
UNCLEAR = "no clear difference"
Curve = dict[float, float]  # the final loss at each learning rate


def best_rate(curve: Curve) -> float:
    """The rate with the lowest loss. A tie goes to the lower rate."""
    return min(curve, key=lambda rate: (curve[rate], rate))


def next_rate(curve: Curve) -> float:
    """Widen, in growing strides, while the best rate is at an end. Then halve the gaps by it."""
    best = best_rate(curve)
    stride = 2 ** min(3, max(1, len(curve) - 1))  # 2, 2, 4, 8, 8, ...
    if best == min(curve):
        rate = best / stride
    elif best == max(curve):
        rate = best * stride
    else:
        gaps = list(pairwise(sorted(curve)))
        # Rates within 20% of each other differ by less than the noise, so then look elsewhere.
        beside_best = [(low, high) for low, high in gaps if best in (low, high)]
        worth_halving = [(low, high) for low, high in beside_best if high / low > 1.2]
        ratio, low = max((high / low, low) for low, high in worth_halving or gaps)
        rate = low * ratio**0.5
    return float(f"{rate:.3g}")


def is_bracketed(curve: Curve) -> bool:
    """Were rates within a factor of 2 tried on both sides of the best?"""
    best = best_rate(curve)
    # The bounds allow for rates that were rounded to three digits.
    below = any(0.49 < rate / best < 1 for rate in curve)
    above = any(1 < rate / best < 2.04 for rate in curve)
    return below and above


@cache
def student_t(confidence: float, df: int) -> float:
    """The t with P(|T| < t) = confidence, for df degrees of freedom."""
    # The angle atan(T / sqrt(df)) has a density proportional to cos^(df - 1), on a finite range.
    angles = np.linspace(0, math.pi / 2, 20001)
    midpoints = (angles[1:] + angles[:-1]) / 2
    mass = np.append(0, np.cumsum(np.cos(midpoints) ** (df - 1)))
    angle = np.interp(confidence * mass[-1], mass, angles)
    return df**0.5 * math.tan(angle)


def paired(losses: list[float], baseline: list[float], rivals: int = 1) -> dict[str, Any]:
    """The mean difference, seed by seed, with an interval that is corrected for the number of
    the baseline's rivals (Bonferroni)."""
    n = len(losses)
    if math.inf in losses:
        return {"verdict": f"diverged on {losses.count(math.inf)} of {n} seeds"}
    if math.inf in baseline:
        return {"verdict": f"the baseline diverged on {baseline.count(math.inf)} of {n} seeds"}

    differences = [loss - base for loss, base in zip(losses, baseline)]
    difference = mean(differences)
    if n < 2:
        return {"difference": difference, "verdict": "one seed cannot tell"}

    margin = student_t(1 - FALSE_ALARMS / rivals, n - 1) * stdev(differences) / n**0.5
    if abs(difference) <= margin:
        verdict = UNCLEAR
    elif difference < 0:
        verdict = "better"
    else:
        verdict = "worse"
    interval = [difference - margin, difference + margin]
    return {"difference": difference, "interval": interval, "verdict": verdict}


def judged(rows: list[dict], n_tables: int = 1) -> list[dict]:
    """Give each arm its verdict against the first."""
    baseline, *rivals = rows
    for row in rivals:
        row |= paired(row["losses"], baseline["losses"], n_tables * len(rivals))
    return rows


def cost_to_reach(target: float, losses: list[float], costs: list[float]) -> float | None:
    """Where ever longer runs first pass a loss, taking it as linear in log(cost) between two."""
    for (short_loss, short_cost), (long_loss, long_cost) in pairwise(zip(losses, costs)):
        if math.inf > short_loss > target >= long_loss:
            fraction = (short_loss - target) / (short_loss - long_loss)
            return short_cost * (long_cost / short_cost) ** fraction
    return None
