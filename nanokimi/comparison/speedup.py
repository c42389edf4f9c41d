"""How many times the tokens the baseline needs to reach an arm's loss.

It is tuned and judged at other multiples of its steps, until two of them enclose that loss.
"""

import math

from nanokimi.comparison import stats
from nanokimi.comparison.arms import Arm, Speedup, changed

Budgets = dict[float, Arm]  # the baseline, by the multiple of its steps; 1 is among them
FINE = (1.5, 2, 3, 4)
DOUBLED = (2, 4)
HALVED = (0.5, 0.25)  # for an arm that is behind


def next_factor(budgets: Budgets, rivals: list[Arm], longer: tuple[float, ...]) -> float | None:
    """The budget to train next, if some rival's loss is not enclosed yet."""
    losses = [budgets[factor].loss for factor in sorted(budgets) if factor >= 1]
    # Once more steps make it worse, the text is overfitted, and still more would not help.
    is_falling = len(losses) == 1 or losses[-1] < losses[-2]
    shortest = budgets[min(budgets)]
    wanted: list[float] = []
    if is_falling and any(arm.loss < losses[-1] for arm in rivals):
        wanted += longer
    if shortest.steps > 1 and any(arm.loss > max(shortest.loss, losses[0]) for arm in rivals):
        wanted += HALVED
    return next((factor for factor in wanted if factor not in budgets), None)


def baseline_at(factor: float, budgets: Budgets) -> Arm:
    """Its search starts from the winner of the nearest budget."""
    baseline = budgets[1]
    nearest = budgets[max(budgets) if factor > 1 else min(budgets)]
    schedule = {
        "max_iters": math.ceil(factor * baseline.steps),
        # A short run would otherwise be mostly warm-up.
        "warmup_iters": math.ceil(min(1, factor) * baseline.cfg.warmup_iters),
    }
    return Arm(f"{baseline.name} x{factor}", changed(nearest.winner, schedule))


def measure(arm: Arm, budgets: Budgets) -> Speedup:
    """Beyond the furthest budget, that budget's cost is a bound."""
    is_ahead = arm.loss < budgets[1].loss
    factors = [factor for factor in sorted(budgets) if (factor >= 1 if is_ahead else factor <= 1)]
    finished = [budgets[factor] for factor in factors if not budgets[factor].has_diverged]
    losses = [budget.loss for budget in finished]

    ratios = {}
    for unit in ("tokens", "steps", "seconds"):
        costs = [getattr(budget, unit) for budget in finished]
        cost = stats.cost_to_reach(arm.loss, losses, costs)
        bound = costs[-1] if is_ahead else costs[0]
        ratios[unit] = (cost or bound) / getattr(arm, unit)
    return Speedup(**ratios, reached=cost is not None)
