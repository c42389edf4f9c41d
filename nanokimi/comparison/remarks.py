"""The paragraphs under a comparison's table: what its figures mean, and what to beware of."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from nanokimi.comparison.across import TOKENS_PER_STEP
from nanokimi.comparison.arms import Record
from nanokimi.comparison.results import UNITS, spectrum, values_of


def remarks(results: Record) -> list[str]:
    paragraphs = [method(results), *kneser_ney(values_of(results))]
    for entry in values_of(results):
        paragraphs += explanations(entry)

    values_by_warning = defaultdict(list)
    for entry in values_of(results):
        for warning in warnings(entry):
            values_by_warning[warning].append(str(entry.get("value")))
    for warning, values in values_by_warning.items():
        at = f"at {results['across']}={','.join(values)}, " if "across" in results else ""
        paragraphs.append(f"Warning: {at}{warning}")
    return list(dict.fromkeys(paragraphs))  # what holds at every value is said once


def method(results: Record) -> str:
    baselines = [entry["arms"][0] for entry in values_of(results)]
    name = baselines[0]["name"]
    spread = "" if "across" in results else " ± standard deviation"
    paragraph = (
        f"Final validation loss in {UNITS[results['metric']]}: mean{spread} on "
        f"{len(baselines[0]['losses'])} fresh seed(s). Timed on {results['device']}. Differences "
        f"from {name} are paired by seed; their intervals hold together with 95% confidence."
    )
    if "across" in results:
        paragraph += " That is over all values, so they are wider than in a value's own report."
    if results.get("across") in TOKENS_PER_STEP:
        fewest = min(row["tokens"] for row in baselines)
        most = max(row["tokens"] for row in baselines)
        count = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        paragraph += f" Steps and warm-up are scaled, so that {name} sees {count} tokens."
    return paragraph


def kneser_ney(values: list[Record]) -> Iterator[str]:
    models = [entry["kneser_ney"] for entry in values]
    figures = dict.fromkeys(f"{model['baseline_bpb']:.3f}" for model in models)
    limits = dict.fromkeys(f" ({model['remark']})" for model in models if model["remark"])
    yield (
        "Kneser-Ney is no network: it only counts the byte n-grams of the training text, and "
        f"reaches {', '.join(figures)} bits per byte{''.join(limits)}."
    )


def explanations(entry: Record) -> Iterator[str]:
    baseline = entry["arms"][0]
    if entry.get("final_eval_tokens"):
        yield (
            f"The losses are on {entry['final_eval_tokens']:,} tokens, spread evenly over the "
            "validation split; --final_eval_tokens=0 takes all of it."
        )

    for row in entry["arms"]:
        if "speedup" in row and "value" in entry:
            yield (
                f"Tokens: how many times as many {baseline['name']} needs to reach that loss, "
                "interpolated between its finished, tuned runs of other lengths. Where there is no "
                "clear difference, this figure is unclear too."
            )
        elif "speedup" in row:
            speedup = row["speedup"]
            bound = "more than" if row["loss"] < baseline["loss"] else "less than"
            yield (
                f"To reach the loss of {row['name']}, {baseline['name']} needs "
                f"{'about' if speedup['reached'] else bound} {speedup['steps']:.2f} times the "
                f"steps and {speedup['seconds']:.2f} times the seconds."
            )

    spectra = {row["name"]: spectrum(row) for row in entry["arms"] if spectrum(row)}
    if spectra:
        shares = [f"{median(middle):.2f} for {name}" for name, (_, middle, _) in spectra.items()]
        yield (
            "Spectra: in a step's change to a hidden matrix, the median singular value is this "
            f"share of the largest: {', '.join(shares)}. At 1, all directions would move alike. "
            "compare.png has the median over matrices and steps, and a band for their middle half."
        )

    unswept = [
        name
        for name, setting in entry.get("unequal_settings", {}).items()
        if not setting["swept_for"] and name not in ("optimizer", "model")
    ]
    if unswept:
        yield (
            f"Not swept, and not the same for all arms: {', '.join(unswept)}. A difference in "
            "the loss may be due to that. report.md has the values."
        )


def warnings(entry: Record) -> Iterator[str]:
    rows = entry["arms"] + entry["longer"]
    for row in rows:
        if not row["bracketed"]:
            yield (
                f"the best rate of {row['name']} is not bracketed by the sweep, so it may be "
                "under-tuned. Raise --trials, or start it from another learning_rate."
            )
        if row["loss"] == math.inf:
            seeds = f"{row['losses'].count(math.inf)} of {len(row['losses'])} seeds"
            yield f"{row['name']} diverged on {seeds}."

    overfit = [row["name"] for row in rows if row.get("has_overfit")]
    if overfit:
        yield (
            f"{', '.join(overfit)} overfit: the validation loss rose again before the end, so the "
            "table measures resistance to overfitting. Use more text, fewer steps or more dropout."
        )

    budgets = sorted([entry["arms"][0], *entry["longer"]], key=lambda row: row["steps"])
    if len(budgets) > 1 and budgets[-2]["loss"] <= budgets[-1]["loss"] < math.inf:
        yield (
            f"{budgets[-1]['name']} is no better than {budgets[-2]['name']}, with fewer steps. "
            "The text may be too small for runs of this length."
        )
