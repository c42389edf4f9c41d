"""results.json and table.csv. Under --across it has `values`, each like a comparison of its own."""

from nanokimi.comparison import folder, setup
from nanokimi.comparison.arms import Arm, Comparison, Table, dataset_of
from nanokimi.comparison.stats import Outcome
from nanokimi.run.metrics import finite

Record = dict[str, object]
COLUMNS = (
    "name", "loss", "spread", "difference", "low", "high", "verdict", "speedup", "reached", "steps",
    "tokens", "parameters", "active_parameters", "seconds", "optimizer_bytes", "learning_rate",
)  # fmt: skip


def record(comparison: Comparison) -> dict:
    top: Record = {
        "arguments": comparison.arguments,
        "device": comparison.device,
        "metric": comparison.metric,
        "setup": setup.facts(comparison),
    }
    if not comparison.across:
        (table,) = comparison.tables
        at = {"at": table.label} if table.label else {}
        return finite(top | at | of_table(table, comparison))
    values = [
        {"value": table.value, "folder": folder.name_for(table)} | of_table(table, comparison)
        for table in comparison.tables
    ]
    return finite(top | {"across": comparison.across, "values": values})


def of_table(table: Table, comparison: Comparison) -> Record:
    baseline = table.arms[0]
    arms = [of_arm(arm, comparison) for arm in table.arms]
    for arm, fields in zip(table.arms[1:], arms[1:]):
        fields |= of_outcome(comparison.pair(arm, baseline).outcome)
    counting = dataset_of(baseline.cfg).baseline()
    return {
        "final_eval_tokens": setup.scored_tokens(table),
        "kneser_ney": {
            "baseline_bpb": counting.bits_per_byte,
            "remark": counting.remark,
            "loss": comparison.kneser_ney(table),
        },
        "unequal_settings": setup.unequal_settings(table),
        "arms": arms,
        "pairs": [
            {"arm": arm.name, "against": against.name} | of_outcome(outcome)
            for arm, against, outcome in comparison.pairs(table)
        ],
        "longer": [of_arm(arm, comparison) for arm in table.rows[len(arms) :]],
    }


def of_outcome(outcome: Outcome) -> Record:
    return {name: value for name, value in outcome._asdict().items() if value is not None}


def of_arm(arm: Arm, comparison: Comparison) -> Record:
    fields: Record = {
        "name": arm.name,
        "steps": arm.steps,
        "tokens": arm.tokens,
        "loss": arm.loss,
        "losses": arm.losses,
        "best": arm.best,
        "bracketed": arm.is_bracketed,
        "by_rate": list(arm.by_rate.items()),
        "parameters": arm.parameters[0],
        "active_parameters": arm.parameters[1],
        "settings": arm.winner.values,
        "tuning": [dict(point=t.point, loss=t.loss, run=t.run) for t in arm.tuning],
    }
    if not comparison.across:  # which leaves the curves to each value's own file
        fields["finals"] = [t.result | dict(loss=t.loss, run=t.run) for t in arm.finals]
    if not arm.has_diverged:
        fields |= dict(spread=arm.spread, seconds=arm.seconds, optimizer_bytes=arm.optimizer_bytes)
    if arm.has_overfit:
        fields["has_overfit"] = True
    if arm.speedup:
        fields["speedup"] = arm.speedup._asdict()
    return fields


def as_rows(results: dict) -> list[Record]:
    """One for each arm, with its numbers as numbers."""
    rows = []
    for entry in results.get("values", [results]):
        at = {"value": entry["value"]} if "value" in entry else {}
        for arm in entry["arms"] + entry["longer"]:
            cells = arm | arm["best"] | dict(zip(("low", "high"), arm.get("interval", ())))
            if speedup := arm.get("speedup"):
                cells |= {"speedup": speedup["tokens"], "reached": speedup["reached"]}
            rows.append(at | {name: cells.get(name) for name in COLUMNS})
    return rows
