"""Compare fairly: tune each arm with as many runs, then judge on fresh seeds.

python compare.py                                   AdamW and Muon, in a minute
python compare.py --optimizers=adamw,muon,mine.py   the first is the baseline
python compare.py --models=k2,gpt2,my_model.py      compare models
python compare.py --variants=dense.py,experts.py    compare config files
python compare.py --sweep weight_decay=0,0.1,0.3    tune more than the rate
python compare.py --across size=1,2,3               does the result last?

Config files and train.py's flags apply to every arm. Reports go to --out_dir
(out/compare). See docs/comparing.md.
"""

import math
import signal
import sys
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

from nanokimi import scale
from nanokimi.comparison import configure, folder, report, speedup, stats, trials
from nanokimi.comparison.arms import Arm, Comparison, Table, Trial, changed, dataset_of, flattened
from nanokimi.comparison.options import FEWEST_TRIALS, Options, parse
from nanokimi.comparison.trials import Runner
from nanokimi.device import keep_freed_memory
from nanokimi.errors import UserError, plain_errors
from nanokimi.notes import note
from nanokimi.once import one_command
from nanokimi.settings.schema import Values
from train import Settings, train

# The method is written as generators. Each yields a round of trials that can train at once, and
# goes on when they all have their losses.
Rounds = Iterator[list[Trial]]

EXTRA_TRIALS = 6  # the most that every arm gains while some arm's best rate is not bracketed
CURVE_POINTS = 6  # evaluations in a run on a fresh seed


@one_command()
def compare(arguments: list[str], command: str = "") -> dict:
    """Take a command line's words, write the reports, and return what results.json holds."""
    if scale.under_torchrun():
        raise UserError("a comparison starts its own processes: use python, not torchrun")
    options, rest = parse(arguments, __doc__)
    tables = configure.tables_for(Settings, options, rest)
    cfgs = [cfg for table in tables for arm in table.arms for cfg in arm.candidates()]
    out_dir = Path(cfgs[0].out_dir or "out/compare").expanduser()

    # The loss per token means nothing between runs whose tokens differ.
    has_same_tokens = len({dataset_of(cfg).fingerprint for cfg in cfgs}) == 1
    comparison = Comparison(
        tables,
        across=tables[0].label.partition("=")[0],
        metric="val_loss" if has_same_tokens else "val_bpb",
        device=" and ".join(sorted({trials.machine(cfg, options.threads) for cfg in cfgs})),
        arguments=arguments,
        command=command or report.command_for(arguments),
    )
    jobs = options.jobs or trials.default_jobs(cfgs, options.threads)
    runner = Runner(train, out_dir, comparison.metric, jobs, options.threads)

    with folder.claimed(out_dir, tables):
        report.print_plan(comparison, jobs, out_dir)
        try:
            with runner.started():
                methods = [fill(table, options, runner) for table in tables]
                for rounds in zip_longest(*methods, fillvalue=[]):
                    runner.run(list(chain(*rounds)))
        except KeyboardInterrupt:
            raise KeyboardInterrupt("stopped. The same command continues from here") from None
        return report.publish(comparison, out_dir)


def fill(table: Table, options: Options, runner: Runner) -> Rounds:
    yield from tune_and_judge(table.arms, options.trials, options.seeds, runner)
    if options.speedup or (options.across and options.speedup is None):
        yield from train_longer(table, options, runner)


def tune_and_judge(arms: list[Arm], n_trials: int, n_seeds: int, runner: Runner) -> Rounds:
    swept = max(arm.n_swept for arm in arms)
    budget = n_trials + swept + (2 if swept else 0)  # two to check the rate again
    runner.expect(len(arms) * (budget + n_seeds))

    # 1. Every arm gets the same number of tuning runs.
    searches = [search(arm, n_trials) for arm in arms]
    while behind := [(arm, s) for arm, s in zip(arms, searches) if len(arm.tuning) < budget]:
        yield [tuning_trial(arm, point) for arm, points in behind for point in next(points)]

    # 2. If one needs more to bracket its best rate, all get more.
    for _ in range(EXTRA_TRIALS):
        if all(arm.is_bracketed for arm in arms):
            break
        runner.expect(len(arms))
        yield [tuning_trial(arm, next_rate(arm)) for arm in arms]

    # 3. The tuning seed flatters its winner. Taking turns spreads a machine's slow moments evenly.
    seeds = range(arms[0].cfg.seed + 1, arms[0].cfg.seed + n_seeds + 1)
    yield [final_trial(arm, seed) for seed in seeds for arm in arms]


def search(arm: Arm, n_trials: int) -> Iterator[list[Values]]:
    """The points to try next: the rate, then each swept setting in turn, then the rate again."""
    configured = flattened(arm.cfg)
    start = {
        name: configured[name] for name in ("learning_rate", *arm.sweeps) if name in configured
    }
    yield [start, start | {"learning_rate": stats.next_rate({arm.cfg.learning_rate: 0})}]

    while len(arm.tuning) < n_trials and not arm.is_bracketed:
        yield [next_rate(arm)]

    for name, values in arm.sweeps.items():
        tried = [trial.point for trial in arm.tuning]
        points = [arm.best | {name: value} for value in values]
        yield [point for point in points if point not in tried]

    while True:
        yield [next_rate(arm)]


def next_rate(arm: Arm) -> Values:
    return arm.best | {"learning_rate": stats.next_rate(arm.by_rate)}


def tuning_trial(arm: Arm, point: Values) -> Trial:
    cfg = changed(arm.cfg, point).replace(eval_interval=0, inspect_interval=0)
    arm.tuning.append(Trial(point, cfg))
    return arm.tuning[-1]


def final_trial(arm: Arm, seed: int) -> Trial:
    cfg = arm.winner.replace(seed=seed, eval_interval=math.ceil(arm.steps / CURVE_POINTS))
    arm.finals.append(Trial({"seed": seed}, cfg))
    return arm.finals[-1]


def train_longer(table: Table, options: Options, runner: Runner) -> Rounds:
    """Give the baseline other budgets, each tuned anew, until it has matched every arm."""
    baseline, *rivals = table.arms
    rivals = [arm for arm in rivals if not arm.has_diverged and not baseline.has_diverged]
    if not options.across:  # which draws a line through all values. Else only a lead is worth it
        rivals = [arm for arm in rivals if is_ahead(arm, table)]
        if not rivals:
            note(f"--speedup has nothing to measure: no arm is clearly ahead of {baseline.name}")

    budgets = {1.0: baseline}
    multiples = speedup.FINE if options.speedup else speedup.DOUBLED
    n_trials = options.trials if options.speedup else FEWEST_TRIALS
    while factor := speedup.next_factor(budgets, rivals, multiples):
        longer = speedup.baseline_at(factor, budgets)
        longer.sweeps = baseline.sweeps if options.speedup else {}
        yield from tune_and_judge([longer], n_trials, options.seeds, runner)
        budgets[factor] = table.longer[factor] = longer
    for arm in rivals:
        arm.speedup = speedup.measure(arm, budgets)


def is_ahead(arm: Arm, table: Table) -> bool:
    baseline = table.arms[0]
    outcome = stats.paired(arm.losses, baseline.losses, table.n_pairs)
    return arm.loss < baseline.loss and outcome.verdict != stats.UNCLEAR


if __name__ == "__main__":
    keep_freed_memory()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as on Ctrl-C
    with plain_errors():
        compare(sys.argv[1:])
