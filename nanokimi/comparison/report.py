"""What a comparison says: in the terminal and in report.md."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from nanokimi.comparison import figure, folder, results, setup, stats, text
from nanokimi.comparison.arms import Arm, Comparison, Table, dataset_of
from nanokimi.comparison.text import Block, Row, counted, format_settings
from nanokimi.errors import shell_command
from nanokimi.loader import PACKAGE, ROOT

RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    "identical": "is identical to",
    stats.UNCLEAR: "is not clearly different from",
}


def command_for(arguments: list[str]) -> str:
    is_installed = ROOT.parent == PACKAGE
    program = ["nanokimi", "compare"] if is_installed else ["python", "compare.py"]
    return shell_command([*program, *arguments])


def print_plan(comparison: Comparison, jobs: int, out_dir: Path) -> None:
    names = ", ".join(arm.name for arm in comparison.tables[0].arms)
    across = f" across {comparison.across}" if comparison.across else ""
    plan = f"comparing {names}{across} in {out_dir}: {counted(jobs, 'job')} on {comparison.device}"
    print(text.for_terminal(plan), flush=True)


def publish(comparison: Comparison, out_dir: Path) -> dict:
    """Save the reports, print the outcome, and return what results.json holds."""
    if comparison.across:
        for table in comparison.tables:
            save(replace(comparison, tables=[table], across=""), out_dir / folder.name_for(table))
    record = save(comparison, out_dir)

    facts = setup.facts(comparison)
    print()
    for name in ("text", "tokenizer", "model", "a run"):
        print(text.for_terminal(f"{name}: {facts[name]}"))
    blocks = [headline(comparison), *outcome(comparison)]
    blocks += [rows(comparison, cost_rows), timing(comparison)]
    for block in [*blocks, f"See {out_dir / 'report.md'} and {out_dir / 'compare.png'}"]:
        print(f"\n{text.for_terminal(block)}")
    return record


def save(comparison: Comparison, out_dir: Path) -> dict:
    record = results.record(comparison)
    texts = {
        "results.json": json.dumps(record, indent=1) + "\n",
        "report.md": page(comparison),
        "table.csv": text.for_csv(results.as_rows(record)),
    }
    reports = {name: content.encode() for name, content in texts.items()}
    folder.save(reports | figure.pictures(comparison), out_dir)
    return record


def page(comparison: Comparison) -> str:
    def markdown(*blocks: Block) -> list[str]:
        return [text.for_markdown(block) for block in blocks if block]

    at = comparison.tables[0].label
    title = f"Comparison at {at}" if at else "Comparison"
    links = []
    if comparison.across:
        title = f"Comparison across {comparison.across}"
        names = map(folder.name_for, comparison.tables)
        listed = ", ".join(f"[{text.escaped(name)}]({name}/report.md)" for name in names)
        links = [f"Each value has a report of its own: {listed}."]
    facts = setup.facts(comparison)
    parts = [
        f"# {text.escaped(title)}",
        *markdown(headline(comparison)),
        "## Set-up",
        "\n".join(f"- **{name.capitalize()}:** {text.escaped(facts[name])}" for name in facts),
        "To repeat it:",
        f"    {text.printable(comparison.command)}",
        "## Losses",
        *markdown(*outcome(comparison), *explanations(comparison)),
        "![The losses](compare.png)",
        *links,
        "## Costs",
        *markdown(rows(comparison, cost_rows), timing(comparison)),
        "## Settings",
        *markdown(rows(comparison, settings_rows)),
        *markdown(f"The same for all: {setup.equal_settings(comparison)}"),
        "## Tuning",
        *markdown(rows(comparison, tuning_rows)),
    ]
    return "\n\n".join(parts) + "\n"


# ---- Sentences ----


def headline(comparison: Comparison) -> str:
    findings = {table.label: finding(table, comparison) for table in comparison.tables}
    everywhere = f"at every {comparison.across}, " if comparison.across else ""
    if len(set(findings.values())) > 1:
        everywhere = ""
    return f"Result: {everywhere}{setup.for_whom(findings, 'at')}."


def finding(table: Table, comparison: Comparison) -> str:
    """Of two arms, what the second is to the first. Of more, what the lowest is to the others."""
    arms = table.arms
    subject = arms[1] if len(arms) == 2 else min(arms, key=lambda arm: arm.loss)
    if subject.has_diverged:
        return f"{subject.name} diverged"
    if len(arms) == 1:
        return f"{subject.name} ends at a validation loss of {subject.loss:.3f} {comparison.unit}"

    outcomes = {
        arm.name: comparison.pair(subject, arm).outcome for arm in arms if arm is not subject
    }
    names = defaultdict(list)
    for name, outcome in outcomes.items():
        relation = RELATIONS.get(outcome.verdict, "cannot be judged on one seed against")
        names["finished, unlike" if outcome.difference is None else relation].append(name)
    relations = ", and ".join(f"{relation} {', '.join(names[relation])}" for relation in names)
    if len(arms) > 2:
        twins = [
            f"; {arm.name} is identical to {against.name}"
            for arm, against, outcome in comparison.pairs(table)
            if outcome.verdict == "identical" and subject not in (arm, against)
        ]
        return f"{subject.name} has the lowest loss: it {relations}{''.join(twins)}"
    (outcome,) = outcomes.values()
    if comparison.across or not outcome.difference or not outcome.interval:
        return f"{subject.name} {relations}"
    low, high = outcome.interval
    return (
        f"{subject.name} {relations}: its validation loss differs by {outcome.difference:+.4f} "
        f"{comparison.unit} (95% interval {low:+.4f} to {high:+.4f})"
    )


def outcome(comparison: Comparison) -> list[Block]:
    table = comparison.tables[0]
    baseline = table.arms[0]
    blocks: list[Block] = [rows(comparison, loss_rows)]
    blocks.append(
        f"Final validation loss in {comparison.unit}: mean ± standard deviation on "
        f"{counted(len(baseline.finals), 'fresh seed')}. Differences are paired by seed, and all "
        "their intervals hold together with 95% confidence."
    )
    remark = dataset_of(baseline.cfg).baseline().remark
    limits = f" ({remark})" if remark else ""
    blocks.append(f"Kneser-Ney is no network: it only counts the text's byte n-grams{limits}.")
    if len(table.arms) > 2:
        pairs = rows(comparison, pair_rows)
        has_seeds = any(pair["seeds"] for pair in pairs)
        about = ", with the seeds that would settle an unclear one of that size"
        blocks += [f"Every pair{about if has_seeds else ''}:", pairs]
    for table in comparison.tables:
        at = f" at {table.label}" if comparison.across else ""
        blocks += [f"Warning{at}: {warning}" for warning in warnings(table)]
        if len(table.arms) == 2 and (seeds := seeds_cell(comparison.pairs(table)[0].outcome)):
            blocks.append(f"To settle a difference of the size seen{at} takes {seeds} seeds.")
        blocks += [] if comparison.across else findings_beside(table)
    return blocks


def warnings(table: Table) -> Iterator[str]:
    for arm in table.rows:
        if arm.always_diverged:
            rates = [trial.cfg.learning_rate for trial in arm.tuning]
            yield f"{arm.name} diverged at every rate, from {min(rates):g} to {max(rates):g}."
        elif not arm.is_bracketed:
            yield (
                f"the best rate of {arm.name} is not bracketed, so it may be under-tuned. "
                "Raise --trials, or start it from another learning_rate."
            )
        if arm.has_diverged:
            yield f"{arm.name} diverged on {arm.losses.count(math.inf)} of {len(arm.losses)} seeds."
    if len({arm.tokens for arm in table.arms}) > 1:
        tokens = ", ".join(f"{arm.tokens:,} for {arm.name}" for arm in table.arms)
        yield f"the arms trained on unequal numbers of tokens: {tokens}."
    if overfit := [arm.name for arm in table.rows if arm.has_overfit]:
        yield (
            f"{', '.join(overfit)} overfit: the validation loss rose again before the end, so the "
            "table measures resistance to overfitting. Use more text, fewer steps or more dropout."
        )
    budgets = sorted([table.arms[0], *table.longer.values()], key=lambda arm: arm.steps)
    if len(budgets) > 1 and budgets[-2].loss <= budgets[-1].loss < math.inf:
        yield (
            f"{budgets[-1].name} is no better than {budgets[-2].name}, with fewer steps. "
            "The text may be too small for runs of this length."
        )


def findings_beside(table: Table) -> Iterator[str]:
    baseline = table.arms[0]
    for arm in table.arms:
        if arm.speedup:
            bound = "more than" if arm.loss < baseline.loss else "less than"
            yield (
                f"To reach the loss of {arm.name}, {baseline.name} needs "
                f"{'about' if arm.speedup.reached else bound} {arm.speedup.steps:.2f} times the "
                f"steps and {arm.speedup.seconds:.2f} times the seconds."
            )
    if shares := [f"{median(a.spectrum[1]):.2f} for {a.name}" for a in table.arms if a.spectrum]:
        yield (
            "Spectra: in a step's change to a hidden matrix, the median singular value is this "
            f"share of the largest: {', '.join(shares)}. At 1, all directions would move alike."
        )
    unequal = setup.unequal_settings(table)
    unswept = [name for name in unequal if not unequal[name]["swept_for"]]
    if unswept := [name for name in unswept if name not in ("optimizer", "model")]:
        yield f"Not swept, and not the same for all arms: {', '.join(unswept)}."


def explanations(comparison: Comparison) -> Iterator[str]:
    baseline = comparison.tables[0].arms[0]
    yield (
        "Every arm had as many whole runs to tune it, on one seed. Its best settings were then "
        "trained on the fresh seeds, and only those runs count. The intervals cover the luck of "
        "the seed, but not that of the tuning or the choice of text."
    )
    if comparison.tables[0].label and not comparison.across:
        yield "These intervals hold for this value alone. Those across all values are wider."
    if any(arm.speedup for table in comparison.tables for arm in table.arms):
        yield (
            f"Tokens: how many times as many {baseline.name} needs to reach that loss, "
            "interpolated between its tuned runs of other lengths. It has no interval."
        )


def timing(comparison: Comparison) -> str:
    finals = [trial for table in comparison.tables for arm in table.rows for trial in arm.finals]
    jobs = sorted({trial.result["jobs"] for trial in finals})
    paragraph = (
        "Time is the wall clock of the training steps, without compiling, evaluating and "
        "saving: the median and range over the fresh seeds, on which the arms took turns, "
        f"{' or '.join(map(str, jobs))} at a time."
    )
    if len({trial.result["call"] for trial in finals}) > 1:
        paragraph += (
            " Some runs are from an earlier command, so the load on the machine may differ."
        )
    return paragraph


# ---- Tables ----


def rows(comparison: Comparison, of: Callable[[Table, Comparison], Iterator[Row]]) -> list[Row]:
    """Those of every table. Under --across, a first column says which value it is."""
    return [
        {f"at {comparison.across}": str(table.value) if comparison.across and i == 0 else ""} | row
        for table in comparison.tables
        for i, row in enumerate(of(table, comparison))
    ]


def loss_rows(table: Table, comparison: Comparison) -> Iterator[Row]:
    baseline = table.arms[0]
    for arm in table.arms if comparison.across else table.rows:
        cells = {"difference": "", "verdict": "baseline"}
        if arm in table.arms[1:]:
            cells = outcome_cells(comparison.pair(arm, baseline).outcome)
        loss = loss_cell(arm.loss) + ("" if arm.spread is None else f" ± {arm.spread:.4f}")
        yield {"arm": arm.name, "loss": loss} | cells | {"tokens": speedup_cell(arm, baseline)}
    if not math.isnan(counting := comparison.kneser_ney(table)):
        yield {"arm": "Kneser-Ney", "loss": loss_cell(counting)}


def pair_rows(table: Table, comparison: Comparison) -> Iterator[Row]:
    for arm, against, outcome in comparison.pairs(table):
        cells = outcome_cells(outcome) | {"seeds": seeds_cell(outcome)}
        yield {"arm": arm.name, "against": against.name} | cells


def cost_rows(table: Table, comparison: Comparison) -> Iterator[Row]:
    models_differ = len({arm.parameters for arm in table.arms}) > 1
    for arm in table.arms if comparison.across else table.rows:
        winner = format_settings(arm.best).replace("learning_rate=", "lr=", 1)
        yield {
            "arm": arm.name,
            "parameters": f"{arm.parameters[0]:,}" if models_differ else "",
            "active": f"{arm.parameters[1]:,}" if models_differ else "",
            "ms per step": "" if arm.has_diverged else time_cell(arm),
            "optimizer MB": "" if arm.has_diverged else f"{arm.optimizer_bytes / 1e6:.2f}",
            "tuning runs": str(len(arm.tuning)),
            "winner": "none" if arm.always_diverged else winner,
        }


def settings_rows(table: Table, comparison: Comparison) -> Iterator[Row]:
    for name, setting in setup.unequal_settings(table).items():
        values = {arm: str(value) for arm, value in setting["values"].items()}
        swept = setting["swept_for"]
        yield {
            "setting": name,
            "swept for": "every arm" if len(swept) == len(values) else ", ".join(swept) or "no arm",
            "values": setup.for_whom(values, "for"),
        }


def tuning_rows(table: Table, comparison: Comparison) -> Iterator[Row]:
    for arm in table.rows:
        for trial in arm.tuning:
            tried = format_settings(trial.point)
            yield {"arm": arm.name, "tried": tried, "loss": loss_cell(trial.loss), "run": trial.run}


def loss_cell(loss: float) -> str:
    return "diverged" if loss == math.inf else f"{loss:.4f}"


def outcome_cells(outcome: stats.Outcome) -> Row:
    difference = "" if outcome.difference is None else f"{outcome.difference:+.4f}"
    if outcome.interval and outcome.verdict != "identical":
        low, high = outcome.interval
        difference += f" [{low:+.4f}, {high:+.4f}]"
    return {"difference": difference, "verdict": outcome.verdict}


def seeds_cell(outcome: stats.Outcome) -> str:
    if outcome.verdict != stats.UNCLEAR:
        return ""
    return f"about {outcome.seeds_needed}" if outcome.seeds_needed else f"over {stats.MOST_SEEDS}"


def time_cell(arm: Arm) -> str:
    ms = [1000 * trial.result["train_seconds"] / arm.steps for trial in arm.finals]
    return f"{median(ms):.1f} ({min(ms):.1f} to {max(ms):.1f})"


def speedup_cell(arm: Arm, baseline: Arm) -> str:
    if not arm.speedup:
        return ""
    bound = ">" if arm.loss < baseline.loss else "<"
    return f"{'' if arm.speedup.reached else bound}{arm.speedup.tokens:.2f}x"
