"""What a comparison shows: a table, results.json, report.md and compare.png."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from nanokimi.files import write_json, write_text

Values = dict[str, Any]
UNITS = {"val_loss": "nats a token", "val_bpb": "bits a byte"}


def spell(point: Values, gap: str = " ") -> str:
    return "".join(f"{gap}{name}={value}" for name, value in point.items())


def write(results: Values, folder: Path) -> Values:
    rows, longer = results["arms"], results["longer"]
    outcome = "\n\n".join([table([cells(row) for row in rows + longer]), *notes(results)])
    tuning = [
        {"arm": row["name"], "tried": spell(t["point"]), "loss": number(t["loss"]), "run": t["run"]}
        for row in rows + longer
        for t in row["tuning"]
    ]
    command = shlex.join(["python", "compare.py", *results["arguments"]])
    page = [f"# Comparison\n\n`{command}`", outcome, "![The losses](compare.png)", "## Tuning"]
    write_text(folder / "report.md", "\n\n".join([*page, table(tuning)]) + "\n")
    plain = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no infinity
    write_json(folder / "results.json", plain)
    draw(rows, results["metric"], folder / "compare.png")
    print(f"\n{outcome}\n\nSee {folder / 'report.md'} and {folder / 'compare.png'}")
    return plain


def number(loss: float) -> str:
    return "diverged" if loss == math.inf else f"{loss:.4f}"


def cells(row: Values) -> dict[str, str]:
    spread = f" ± {row['spread']:.4f}" if row.get("spread") is not None else ""
    difference = f"{row['difference']:+.4f}" if "difference" in row else ""
    interval = " [{:+.4f}, {:+.4f}]".format(*row["interval"]) if "interval" in row else ""
    return {
        "arm": row["name"],
        "loss": number(row["loss"]) + spread,
        "difference": difference + interval,
        "verdict": row.get("verdict", "baseline"),
        "ms a step": f"{1000 * row['seconds'] / row['steps']:.1f}" if "seconds" in row else "",
        "state MB": f"{row['optimizer_bytes'] / 1e6:.2f}" if "seconds" in row else "",
        "tuning runs": str(len(row["tuning"])),
        "winner": spell(row["best"]).replace("learning_rate", "lr"),
    }


def table(rows: list[dict[str, str]]) -> str:
    """Markdown that reads well in a terminal too."""
    lines = [list(rows[0]), *([cell.strip() for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def notes(results: Values) -> list[str]:
    first = results["arms"][0]
    lines = [
        f"Final validation loss in {UNITS[results['metric']]}: mean ± standard deviation on "
        f"{len(first['losses'])} fresh seed(s). Timed on {results['device']}.\nDifferences from "
        f"{first['name']} are paired by seed; their intervals hold together with 95% confidence."
    ]
    for row in results["arms"] + results["longer"]:
        if not row["bracketed"]:
            lines.append(
                f"Warning: the best rate of {row['name']} is not bracketed by the sweep, so it may "
                "be under-tuned. Raise --trials, or start it from another learning_rate."
            )
        if gain := row.get("speedup"):
            about = "about" if gain["reached"] else "more than"
            lines.append(
                f"To reach the loss of {row['name']}, {first['name']} needs {about} "
                f"{gain['steps']:.2f} times the steps and {gain['seconds']:.2f} times the seconds."
            )
    return lines


def draw(rows: list[Values], metric: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only now

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    by_step, by_time, by_rate = figure.subplots(1, 3)
    for i, row in enumerate(rows):
        color = f"C{i}"
        if curves := [run["curve"] for run in row["finals"] if run["loss"] < math.inf]:
            keys = ("step", "train_seconds", metric)
            steps, seconds, losses = np.array([[[x[k] for k in keys] for x in c] for c in curves]).T
            for axes, x in [(by_step, steps[:, 0]), (by_time, np.median(seconds, 1))]:
                axes.plot(x, losses.mean(1), "o-", color=color, markevery=[-1])
                axes.fill_between(x, losses.min(1), losses.max(1), color=color, alpha=0.2, lw=0)
        rates, finals = np.array(row["by_rate"]).T
        by_rate.plot(rates, finals, ".-", color=color, label=row["name"])
        by_rate.plot(rates[finals.argmin()], finals.min(), "*", color=color, markersize=13)
        lost = rates[np.isinf(finals)]
        by_rate.plot(
            lost, [0.97] * len(lost), "x", c=color, transform=by_rate.get_xaxis_transform()
        )
    by_step.set(xlabel="step", ylabel=f"validation loss ({UNITS[metric]})", title="Loss by step")
    by_time.set(xlabel="seconds of training", title="Loss by time")
    by_rate.set(xlabel="learning rate (★ chosen, × diverged)", title="Final loss by rate")
    by_rate.set_xscale("log")
    by_rate.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    low, high = by_rate.get_xlim()
    by_rate.locator_params("x", subs=(1, 3) if high < 500 * low else (1,))
    by_step.legend(*by_rate.get_legend_handles_labels())
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=130)
