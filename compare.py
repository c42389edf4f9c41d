"""Compare fairly: tune each arm with as many runs, then judge on fresh seeds.

python compare.py                                   AdamW and Muon, in minutes
python compare.py --optimizers=adamw,muon,mine.py   the first is the baseline
python compare.py --models=k2,gpt2,my_model.py      compare models
python compare.py --variants=dense.py,experts.py    compare config files
python compare.py --sweep weight_decay=0,0.1,0.3    tune more than the rate
python compare.py --across size=1,2,3               does the result last?

Config files and train.py's flags apply to every arm. Reports go to --out_dir
(out/compare). See docs/comparing.md.
"""

import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import mean, median, stdev

from data import Dataset, DataSettings, dataset_for
from nanokimi import scale, settings, start
from nanokimi.comparison import across, command, forecast, report, results, stats
from nanokimi.comparison.across import Case
from nanokimi.comparison.arms import Arm, Record, SettingsDict, candidates, changed
from nanokimi.comparison.budgets import Budgets
from nanokimi.comparison.code import Code
from nanokimi.comparison.configure import arms_with, load_arms, note_only_for
from nanokimi.comparison.folder import check_ownership
from nanokimi.comparison.stats import judged
from nanokimi.comparison.text import format_settings, print_wrapped
from nanokimi.comparison.trials import Trials, as_trial, data_settings, devices, working
from nanokimi.device import keep_freed_memory
from nanokimi.errors import UserError, plain_errors
from nanokimi.notes import note
from nanokimi.once import one_command
from nanokimi.plugins import models, optimizers
from nanokimi.run import causality, diagnosis
from nanokimi.settings import Config, checks
from train import Settings, train

Datasets = dict[tuple, Dataset]  # by the settings that decide the tokens
EXTRA_TRIALS = 6  # the most that every arm gains while some arm's best rate is not bracketed


@one_command()
def compare(arguments: list[str]) -> Record:
    """Take a command line's words, write the reports, and return what results.json holds."""
    if scale.under_torchrun():
        raise UserError("a comparison runs in one process: start it with python, not torchrun")
    options, rest = command.parse(arguments, __doc__)
    configs, flags = settings.split_arguments(rest, Settings, *Settings.groups)
    if options.across:
        cases = across.load_cases(options.across[0], flags, partial(swept_arms, options, configs))
        return compare_across(cases, options, arguments)

    # Build every arm with every swept value, to fail now and not after an hour.
    arms = swept_arms(options, configs, flags)
    runs, datasets = prepare({"": arms})
    with working(runs, arms):
        outcome = compare_arms(arms, options, runs, datasets)
        return report.write({"arguments": arguments} | outcome, runs.folder)


def compare_across(cases: list[Case], options: Namespace, arguments: list[str]) -> Record:
    """The same at each value of a setting. The values share one folder of runs."""
    runs, datasets = prepare({case.label: case.arms for case in cases})
    across.refuse_same_runs(cases, runs.first_fingerprint)
    for case in cases:
        check_ownership(runs.folder / case.folder_name)

    every_arm = [arm for case in cases for arm in case.arms]
    with working(runs, every_arm):
        val_tokens = [len(datasets[data_settings(case.arms[0].cfg)].val) for case in cases]
        forecasts = forecast.forecast_cases(cases, options, runs, train_arms, val_tokens)
        forecast.print_plan(cases, forecasts)

        outcomes = []
        for index, case in enumerate(cases):
            forecast.print_heading(case, forecasts, index)
            runs.restart_count()
            outcome = {"arguments": arguments, "at": case.label}
            outcome |= compare_arms(case.arms, options, runs, datasets)
            report.save(outcome, runs.folder / case.folder_name)
            print_wrapped(f"wrote {runs.folder / case.folder_name / 'report.md'}")
            outcomes.append(outcome)
        runs.check_one_text(candidates(every_arm))
        return report.write(results.summary(cases, outcomes), runs.folder)


def compare_arms(arms: list[Arm], options: Namespace, runs: Trials, datasets: Datasets) -> Record:
    """Tune every arm, train its winner on fresh seeds, and judge it against the baseline."""
    rows = judged(train_arms(arms, options, runs))
    wants_speedup = bool(options.across) if options.speedup is None else options.speedup
    longer = train_longer(arms[0], rows, options, runs) if wants_speedup else []
    return results_of(arms, rows, longer, runs, datasets)


def train_arms(arms: list[Arm], options: Namespace, runs: Trials) -> list[Record]:
    """Tune the arms a run at a time, so that none ever has had more, then run the winners."""
    swept = max(arm.swept_values() for arm in arms)
    budget = options.trials + swept + (2 if swept else 0)  # two to check the rate again
    planned = len(arms) * (budget + options.seeds)
    runs.planned += planned
    print(f"plan: {planned} runs, {budget} to tune and {options.seeds} on fresh seeds for each of")
    for arm in arms:
        tuned = f"learning_rate from {arm.cfg.learning_rate:g}" + format_settings(arm.sweeps, ", ")
        print_wrapped(f"  {arm.name}: {arm.cfg.max_iters} steps, {tuned}", hanging=4)

    searches = [search(arm, options.trials) for arm in arms]
    for trial in range(budget + EXTRA_TRIALS):
        if trial >= budget:
            unsure = ", ".join(arm.name for arm in arms if not stats.is_bracketed(arm.curve()))
            if not unsure:
                break
            print_wrapped(f"one more run each: the best rate is not bracketed for {unsure}")
            runs.planned += len(arms)
        for arm, points in zip(arms, searches):
            point = next(points)
            result = runs.run(arm.name + format_settings(point), changed(arm.cfg, point))
            arm.tried.append(dict(point=point, loss=result["loss"], run=result["run"]))

    # The tuning seed flatters its winner. Taking turns spreads a machine's slow moments evenly.
    for offset in range(1, options.seeds + 1):
        for arm in arms:
            point = arm.best() | {"seed": arms[0].cfg.seed + offset}
            label = arm.name + format_settings(point)
            arm.finals.append(runs.run(label, changed(arm.cfg, point), timed=True))
    return [summarise(arm) for arm in arms]


def search(arm: Arm, trials: int) -> Iterator[SettingsDict]:
    """What to try next: the rate, then each swept setting in turn, then the rate again."""
    configured = results.flattened(arm.cfg.values)
    yield {name: configured[name] for name in ("learning_rate", *arm.sweeps) if name in configured}

    while len(arm.tried) < trials and not stats.is_bracketed(arm.curve()):
        yield arm.best() | {"learning_rate": stats.next_rate(arm.curve())}

    for name, values in arm.sweeps.items():
        for value in values:
            point = arm.best() | {name: value}
            if all(point != run["point"] for run in arm.tried):
                yield point

    while True:
        yield arm.best() | {"learning_rate": stats.next_rate(arm.curve())}


def summarise(arm: Arm) -> Record:
    """An arm's record in results.json."""
    losses = [run["loss"] for run in arm.finals]
    row: Record = dict(name=arm.name, steps=arm.cfg.max_iters, loss=mean(losses), losses=losses)
    if math.inf not in losses:
        row["spread"] = stdev(losses) if len(losses) > 1 else None
        row["seconds"] = median(run["train_seconds"] for run in arm.finals)
        row["optimizer_bytes"] = arm.finals[0]["optimizer_bytes"]
    row |= results.faults(arm.finals)
    row["best"] = arm.best()
    row["bracketed"] = stats.is_bracketed(arm.curve())
    row["by_rate"] = sorted(arm.curve().items())
    row["tuning"] = arm.tried
    row["finals"] = arm.finals
    row["settings"] = changed(arm.cfg, arm.best()).values
    return row


def train_longer(
    baseline: Arm, rows: list[Record], options: Namespace, runs: Trials
) -> list[Record]:
    """Give the baseline other budgets, each tuned anew, until it has matched every arm."""
    budgets = Budgets(baseline, rows, options, train_arms)
    if not budgets.rivals and not options.across:
        note(f"--speedup has nothing to measure: no arm is ahead of {baseline.name}")
    return budgets.measure(runs)


# Before and after the runs.


def prepare(arms_by_label: dict[str, list[Arm]]) -> tuple[Trials, Datasets]:
    """Check the folder, read the texts, and build everything once. Nothing is written yet."""
    cfgs = candidates(chain.from_iterable(arms_by_label.values()))
    folder = Path(cfgs[0].out_dir or "out/compare").expanduser()
    check_ownership(folder)
    code = Code(cfgs)

    datasets: Datasets = {}
    for label, arms in arms_by_label.items():
        for cfg in candidates(arms):
            if data_settings(cfg) not in datasets:
                with across.errors_at(label):
                    datasets[data_settings(cfg)] = dataset_for(cfg.part(DataSettings))
    for label, arms in arms_by_label.items():
        for cfg in candidates(arms):
            with across.errors_at(label):
                try_building(cfg, datasets[data_settings(cfg)])
    for data in datasets.values():  # a run that is reused would not tell of it again
        diagnosis.check_validation(data)

    # The loss per token means nothing between runs whose tokens differ.
    fingerprints = {key: data.fingerprint for key, data in datasets.items()}
    metric = "val_loss" if len(set(fingerprints.values())) == 1 else "val_bpb"
    return Trials(folder, train, fingerprint, metric, code, fingerprints), datasets


def results_of(
    arms: list[Arm], rows: list[Record], longer: list[Record], runs: Trials, datasets: Datasets
) -> Record:
    runs.check_one_text(candidates(arms))
    for arm, row in zip(arms + [arms[0]] * len(longer), rows + longer):
        winner = changed(arm.cfg, row["best"])
        runs.refuse_edited_code(winner)
        model = models.build(winner.values, datasets[data_settings(winner)].tokenizer.vocab_size)
        row["parameters"], row["active_parameters"] = models.count_parameters(model)

    limit = arms[0].cfg.final_eval_tokens
    longest_split = max(len(datasets[data_settings(cfg)].val) for cfg in candidates(arms))
    bits_per_byte, remark = datasets[data_settings(arms[0].cfg)].baseline()
    return {
        "device": devices(arms),
        "metric": runs.metric,
        "final_eval_tokens": 0 if longest_split <= limit else limit,
        "kneser_ney": results.kneser_ney(bits_per_byte, remark, rows, runs.metric),
        "unequal_settings": results.unequal_settings(rows),
        "arms": rows,
        "longer": longer,
    }


def fingerprint(cfg: Config) -> str:
    return dataset_for(cfg.part(DataSettings)).fingerprint


def try_building(cfg: Config, data: Dataset) -> None:
    vocab_size = data.tokenizer.vocab_size
    world = scale.World(cfg.part(scale.Machine), cfg.seed, cfg.batch_size * cfg.block_size)
    checks.check_fit(cfg, len(data.train), len(data.val), vocab_size, world)
    model = models.build(cfg.values, vocab_size)
    optimizers.build(model, cfg.values)
    # The runs themselves are quiet, and have an eval_interval of their own.
    checks.note_idle_settings(as_trial(cfg, timed=True), model, n_ranks=1)
    with across.errors_at(f"model={cfg.model}"):
        causality.check(model, vocab_size, cfg.block_size)


# From the command line to the arms.


def swept_arms(options: Namespace, configs: list[str], flags: SettingsDict) -> list[Arm]:
    arms = make_arms(options, configs, flags)
    for sweep in options.sweep:
        add_sweep(arms, sweep)
    return arms


def make_arms(options: Namespace, configs: list[str], flags: SettingsDict) -> list[Arm]:
    recipes = command.recipes(options, flags)
    command.check_flags(flags)
    optimizer_args = {name: flags[name] for name in flags if name.startswith("optimizer_args.")}
    shared_flags = {name: flags[name] for name in flags if name not in optimizer_args}
    arms = load_arms(Settings, recipes, configs, shared_flags, load=start.load)

    for name, value in optimizer_args.items():
        for arm in arms_using(arms, name):
            arm.cfg = changed(arm.cfg, {name: value})
    return arms


def add_sweep(arms: list[Arm], sweep: str) -> None:
    names = [arm.name for arm in arms]
    owner, name, values = command.split_sweep(sweep, names)
    chosen = [arm for arm in arms if owner in ("", arm.name, *arm.name.split())]
    if not chosen:
        raise UserError(f"--sweep {sweep}: the arms are {', '.join(names)}")
    if all(arm.ignores(name) for arm in chosen):
        raise UserError(f"--sweep {sweep} would have no effect: no arm that it names uses {name}")

    for arm in arms_using(chosen, name):
        swept = arm.sweeps.setdefault(name, [])
        for value in values:
            if value not in swept:
                swept.append(value)
            if arm.swept_values() > command.MAX_SWEPT:
                raise UserError(f"an arm's sweeps may have at most {command.MAX_SWEPT} values")


def arms_using(arms: list[Arm], name: str) -> list[Arm]:
    """The arms whose model and optimizer take a setting. If no optimizer does, all of them,
    so that building one says why."""
    if name.startswith("optimizer_args."):
        chosen = [arm for arm in arms if arm.rule.takes(name.partition(".")[2])]
    else:
        chosen = arms_with(name.partition(".")[0], arms)
        chosen = [arm for arm in chosen if not arm.ignores(name)]
    if 0 < len(chosen) < len(arms):
        note_only_for(name, chosen)
    return chosen or arms


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors():
        compare(sys.argv[1:])
