"""The arithmetic of a comparison: which rate to try next, and what the seeds' losses show.

A run that diverged has an infinite loss.
"""

import math
from functools import cache
from itertools import pairwise
from statistics import mean, stdev
from typing import NamedTuple

import numpy as np

FALSE_ALARMS = 0.05  # for a whole report, however many intervals it has
POWER = 0.8  # the chance of a verdict with which a number of seeds settles a difference
MOST_SEEDS = 100
UNCLEAR = "no clear difference"
Curve = dict[float, float]  # the final loss at each learning rate


class Outcome(NamedTuple):
    verdict: str
    difference: float | None = None
    interval: tuple[float, float] | None = None
    seeds_needed: int | None = None  # if it is unclear, and at most MOST_SEEDS would settle it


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


def paired(losses: list[float], others: list[float], n_intervals: int = 1) -> Outcome:
    """The mean difference, seed by seed. So many intervals hold together (Bonferroni)."""
    n = len(losses)
    if math.inf in losses:
        return Outcome(f"diverged on {losses.count(math.inf)} of {n} seeds")
    if math.inf in others:
        return Outcome(f"the other diverged on {others.count(math.inf)} of {n} seeds")
    if losses == others:
        return Outcome("identical", 0.0, (0.0, 0.0))

    differences = [loss - other for loss, other in zip(losses, others)]
    difference = mean(differences)
    if n < 2:
        return Outcome("one seed cannot tell", difference)

    confidence = 1 - FALSE_ALARMS / n_intervals
    margin = student_t(confidence, n - 1) * stdev(differences) / n**0.5
    interval = (difference - margin, difference + margin)
    if abs(difference) <= margin:
        return Outcome(UNCLEAR, difference, interval, seeds_needed(differences, confidence))
    return Outcome("better" if difference < 0 else "worse", difference, interval)


def seeds_needed(differences: list[float], confidence: float) -> int | None:
    """To settle a difference, if it truly has this mean and this spread."""
    effect = abs(mean(differences)) / stdev(differences)
    for n in range(len(differences) + 1, MOST_SEEDS + 1):
        if effect * n**0.5 >= student_t(confidence, n - 1) + student_t(2 * POWER - 1, n - 1):
            return n
    return None


def cost_to_reach(target: float, losses: list[float], costs: list[float]) -> float | None:
    """Where ever longer runs first pass a loss, taking it as linear in log(cost) between two."""
    if target in losses:
        return costs[losses.index(target)]
    for (short_loss, short_cost), (long_loss, long_cost) in pairwise(zip(losses, costs)):
        if math.inf > short_loss > target > long_loss:
            fraction = (short_loss - target) / (short_loss - long_loss)
            return short_cost * (long_cost / short_cost) ** fraction
    return None


def has_overfit(curve: list[dict[str, float]]) -> bool:
    """Whether a run's last evaluation is clearly worse than an earlier one."""
    if not curve:
        return False
    lowest = min(line["val_loss"] for line in curve)
    # The last evaluation covers more text than the others, so a rise alone proves nothing.
    return curve[-1]["val_loss"] > 1.03 * lowest and curve[-1]["loss"] < 0.9 * lowest
