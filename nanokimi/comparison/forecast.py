"""How long a comparison will take: the runs that are left, at the speed of a few timed steps."""

import io
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import dataclass

from nanokimi.comparison import stats, text
from nanokimi.comparison.across import Case
from nanokimi.comparison.arms import Arm, Record
from nanokimi.comparison.budgets import Budgets, TrainArms
from nanokimi.comparison.trials import CURVE_POINTS, DIVERGENCE, Trials, as_trial, read_result
from nanokimi.run.timing import EVALUATION_COST, Pace, time_steps
from nanokimi.settings import Config

TIMED_STEPS = 6
USUAL_EXTRA_TRIALS = 2  # what it takes to bracket a best rate that is 4 times off its start


@dataclass
class Forecast:
    """What is left at one value."""

    runs: int  # those that are certain
    seconds: float  # for these
    most_seconds: float  # with longer searches, and every longer budget that may prove necessary


class DryRun(Trials):
    """Takes the place of the trials, and trains nothing. A run that is not stored has no folder."""

    def __init__(self, runs: Trials) -> None:
        super().__init__(
            runs.folder, runs.train, runs.fingerprint, runs.metric, runs.code, runs.fingerprints
        )
        self.foreseen: dict[str, Record] = {}

    def run(self, label: str, cfg: Config, timed: bool = False) -> Record:
        key = self.key(as_trial(cfg, timed))
        stored = read_result(self.folder / "runs" / key)
        if stored is not None:
            return self.with_loss(stored, key)
        if key in self.foreseen:  # by an earlier value, which has counted it
            return self.foreseen[key] | {"run": key}
        # Each is worse than all before it, so a search ends as early as it can.
        loss = 1e6 + len(self.foreseen)
        self.foreseen[key] = dict(loss=loss, run=None, train_seconds=1, optimizer_bytes=0)
        return self.foreseen[key]


def forecast_cases(
    cases: list[Case],
    options: Namespace,
    runs: Trials,
    train_arms: TrainArms,
    val_tokens: list[int],
) -> list[Forecast]:
    """`val_tokens` has the length of each value's validation split."""
    dry_run = DryRun(runs)
    forecasts = []
    for case, split_size in zip(cases, val_tokens):
        with redirect_stdout(io.StringIO()):
            certain, possible = foresee(case.arms, options, dry_run, train_arms)

        forecast = Forecast(runs=0, seconds=0, most_seconds=0)
        for arm in case.arms:
            records = certain[arm.name] + (possible if arm is case.arms[0] else [])
            if not any(map(runs_left, records)):
                continue
            pace = pace_of(arm.cfg, runs)
            for record in certain[arm.name]:
                forecast.runs += runs_left(record)
                forecast.seconds += seconds_left(record, arm.cfg, pace, split_size)
            for record in records:
                most = seconds_left(record, arm.cfg, pace, split_size, USUAL_EXTRA_TRIALS)
                forecast.most_seconds += most
        forecasts.append(forecast)
    return forecasts


def foresee(
    arms: list[Arm], options: Namespace, dry_run: DryRun, train_arms: TrainArms
) -> tuple[dict[str, list[Record]], list[Record]]:
    """The records that each arm will need, and those that the baseline may need as well."""
    rows = train_arms([Arm(arm.name, arm.cfg, arm.sweeps) for arm in arms], options, dry_run)
    certain = {row["name"]: [row] for row in rows}
    if options.speedup is False or len(arms) == 1:
        return certain, []

    # Stored results decide the next budget, up to the first that is missing.
    budgets = Budgets(arms[0], stats.judged(rows), options, train_arms)
    is_known = not any(map(runs_left, rows))
    while is_known:
        factor = budgets.next_factor()
        if factor is None:
            return certain, []
        record = budgets.train(factor, dry_run)
        certain[arms[0].name].append(record)
        is_known = not runs_left(record)
        if factor < 1 and not is_known:  # the longer ones are settled
            return certain, []
    return certain, [budgets.train(factor, dry_run) for factor in budgets.untried_longer()]


def runs_left(record: Record) -> int:
    return sum(run["run"] is None for run in record["tuning"] + record["finals"])


def pace_of(cfg: Config, runs: Trials) -> Pace:
    cfg = as_trial(cfg, timed=False).replace(learning_rate=1e-4)
    try:
        time_steps(cfg, 1, runs.train)  # imports and compiles, which later runs need not
        return time_steps(cfg, TIMED_STEPS, runs.train)
    except DIVERGENCE:  # and so will its runs, at once
        return Pace(step=0, overhead=0)


def seconds_left(
    record: Record, cfg: Config, pace: Pace, split_size: int, extra_trials: int = 0
) -> float:
    def evaluation(max_tokens: int) -> float:
        tokens = min(max_tokens or split_size, split_size)
        return EVALUATION_COST * pace.step * tokens / cfg.tokens_per_step

    one_run = pace.overhead + record["steps"] * pace.step + evaluation(cfg.final_eval_tokens)
    # On a fresh seed, each point of the curve is also saved, which about doubles the overhead.
    curve = (min(CURVE_POINTS, record["steps"]) - 1) * evaluation(cfg.eval_tokens) + pace.overhead

    finals = sum(run["run"] is None for run in record["finals"])
    trials = runs_left(record) - finals
    if trials:
        trials += extra_trials
    return trials * one_run + finals * (one_run + curve)


def print_plan(cases: list[Case], forecasts: list[Forecast]) -> None:
    rows = []
    for case, forecast in zip(cases, forecasts):
        cfg = case.arms[0].cfg
        rows.append(
            {
                case.setting: case.text,
                "steps": f"{cfg.max_iters:,}",
                "warm-up": f"{cfg.warmup_iters:,}",
                "tokens": f"{cfg.max_iters * cfg.tokens_per_step:,}",
                "runs left": str(forecast.runs),
                "time": time_left([forecast]) if forecast.most_seconds else "",
            }
        )
    print(f"\n{text.terminal_table(rows)}\n")

    if not any(forecast.runs for forecast in forecasts):
        print("Every run is done already.")
        return
    compiles = any(arm.cfg.compile for case in cases for arm in case.arms)
    text.print_wrapped(
        f"Expect {time_left(forecasts)}{', and time to compile each run' if compiles else ''}. "
        "The results decide how many runs are added to these. Ctrl-C stops it, and the same "
        "command continues."
    )


def print_heading(case: Case, forecasts: list[Forecast], index: int) -> None:
    heading = f"{case.label}, value {index + 1} of {len(forecasts)}"
    if any(forecast.runs for forecast in forecasts[index:]):
        heading += f" ({time_left(forecasts[index:])} left in all)"
    print()
    text.print_wrapped(heading, hanging=4)


def time_left(forecasts: list[Forecast]) -> str:
    least = duration(sum(forecast.seconds for forecast in forecasts))
    most = duration(sum(forecast.most_seconds for forecast in forecasts))
    return f"about {least}" if least == most else f"{least} to {most}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"
