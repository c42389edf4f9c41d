"""What a comparison shows: a table in the terminal, results.json, report.md and compare.png."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from nanokimi.comparison import text
from nanokimi.comparison.arms import Record
from nanokimi.comparison.figure import draw
from nanokimi.comparison.folder import new_reports
from nanokimi.comparison.remarks import remarks
from nanokimi.comparison.results import best_rate, values_of
from nanokimi.comparison.text import Row, format_settings, markdown_table, markdown_text
from nanokimi.errors import shell_command
from nanokimi.files import write_json, write_text


def write(results: Record, folder: Path) -> Record:
    """Save the three reports, print the outcome, and return what results.json holds."""
    stored = save(results, folder)
    rows = table(results, outcome_rows, str)
    print()
    if "across" in results:
        text.print_wrapped(title(results) + ":")
    print(text.terminal_table(rows, n_keys=2 if "across" in results else 1))
    paths = f"See {folder / 'report.md'} and {folder / 'compare.png'}"
    for paragraph in [*remarks(results), paths]:
        print()
        text.print_wrapped(paragraph)
    return stored


def save(results: Record, folder: Path) -> Record:
    stored = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no infinity
    with new_reports(folder) as drafts:
        write_json(drafts / "results.json", stored)
        write_text(drafts / "report.md", page(results))
        draw(results, drafts / "compare.png")
    return stored


def title(results: Record) -> str:
    if "across" in results:
        return f"Comparison across {results['across']}"
    return f"Comparison at {results['at']}" if "at" in results else "Comparison"


def page(results: Record) -> str:
    paragraphs = [
        f"# {markdown_text(title(results))}",
        text.markdown_code(shell_command(["python", "compare.py", *results["arguments"]])),
        markdown_table(table(results, outcome_rows, markdown_text)),
        *map(markdown_text, remarks(results)),
        "![The losses](compare.png)",
    ]
    for heading, rows_of in [("Settings that differ", settings_rows), ("Tuning", tuning_rows)]:
        rows = table(results, rows_of, markdown_text)
        if rows:
            paragraphs += [f"## {heading}", markdown_table(rows)]
    return "\n\n".join(paragraphs) + "\n"


def table(
    results: Record, rows_of: Callable[[Record], Iterator[Row]], escape: Callable[[str], str]
) -> list[Row]:
    """The rows of every value. Under --across, a first column says which value it is."""
    rows = []
    for entry in values_of(results):
        at = str(entry.get("value", ""))
        if at and escape is markdown_text:
            label = escape(f"{results['across']}={at}")
            at = f"[{label}]({entry['folder']}/report.md)"
        for row in rows_of(entry):
            cells = {name: escape(cell) for name, cell in row.items()}
            if "difference" in row:  # an interval's brackets read better without backslashes
                cells["difference"] = row["difference"]
            rows.append({"at": at} | cells)
            at = ""
    return rows


def outcome_rows(entry: Record) -> Iterator[Row]:
    """The summary of --across leaves the costs and the other budgets to a value's own report."""
    if "value" in entry:
        for row in entry["arms"]:
            yield outcome_cells(row) | {"winner": winner_cell(row)}
    else:
        rows = entry["arms"] + entry["longer"]
        for row in rows:
            yield outcome_cells(row) | cost_cells(row, with_sizes=models_differ(rows))
    if "loss" in entry.get("kneser_ney", {}):
        yield {"arm": "Kneser-Ney", "loss": loss_cell(entry["kneser_ney"])}


def outcome_cells(row: Record) -> Row:
    difference = f"{row['difference']:+.4f}" if "difference" in row else ""
    if "interval" in row:
        low, high = row["interval"]
        difference += f" [{low:+.4f}, {high:+.4f}]"
    return {
        "arm": row["name"],
        "loss": loss_cell(row),
        "difference": difference,
        "verdict": row.get("verdict", "baseline"),
        "tokens": tokens_cell(row),
    }


def cost_cells(row: Record, with_sizes: bool) -> Row:
    finished = "seconds" in row
    return {
        "parameters": f"{row['parameters']:,}" if with_sizes else "",
        "active": f"{row['active_parameters']:,}" if with_sizes else "",
        "ms per step": f"{1000 * row['seconds'] / row['steps']:.1f}" if finished else "",
        "state MB": f"{row['optimizer_bytes'] / 1e6:.2f}" if finished else "",
        "tuning runs": str(len(row["tuning"])),
        "winner": winner_cell(row),
    }


def models_differ(rows: list[Record]) -> bool:
    if "parameters" not in rows[0]:  # a copy of the first compare.py counts none
        return False
    sizes = {(row["parameters"], row["active_parameters"]) for row in rows}
    models = {row["settings"]["model"] for row in rows}
    return len(sizes) > 1 or len(models) > 1


def loss_cell(row: Record) -> str:
    if row["loss"] == math.inf:
        return "diverged"
    spread = f" ± {row['spread']:.4f}" if row.get("spread") is not None else ""
    return f"{row['loss']:.4f}{spread}"


def tokens_cell(row: Record) -> str:
    if "tokens" not in row.get("speedup", {}):
        return ""
    ratio = f"{row['speedup']['tokens']:.2f}x"
    if row["speedup"]["reached"]:
        return ratio
    return f">{ratio}" if row["difference"] < 0 else f"<{ratio}"


def winner_cell(row: Record) -> str:
    if best_rate(row) is None:
        return ""
    return format_settings(row["best"]).replace(" learning_rate=", "lr=")


def settings_rows(entry: Record) -> Iterator[Row]:
    for name, setting in entry.get("unequal_settings", {}).items():
        arms_by_value = defaultdict(list)
        for arm, value in setting["values"].items():
            arms_by_value[str(value)].append(arm)
        values = [f"{value} for {', '.join(arms)}" for value, arms in arms_by_value.items()]

        swept = ", ".join(setting["swept_for"])
        if len(setting["swept_for"]) == len(setting["values"]):
            swept = "every arm"
        yield {"setting": name, "swept for": swept or "no arm", "values": "; ".join(values)}


def tuning_rows(entry: Record) -> Iterator[Row]:
    for row in entry["arms"] + entry["longer"]:
        for trial in row.get("tuning", []):
            yield {
                "arm": row["name"],
                "tried": format_settings(trial["point"]).strip(),
                "loss": loss_cell(trial),
                "run": trial["run"],
            }
