"""What a run takes from an earlier one, and which settings may differ from it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanokimi.errors import UserError
from nanokimi.run import checkpoint
from nanokimi.run.checkpoint import Checkpoint

# Changing any other setting would make the saved state mean something else.
MAY_CHANGE = """out_dir init_from overwrite dataset encoding text_field max_iters batch_size
    gradient_accumulation_steps learning_rate adamw_learning_rate weight_decay grad_clip
    qk_clip balance_rate dropout schedule warmup_iters decay_fraction min_lr_fraction log_interval
    eval_interval eval_tokens checkpoint_interval sample_tokens quiet device dtype compile
    zero_stage master_weights first_moment_dtype second_moment_dtype offload
    activation_checkpointing short_context_fraction short_context_factor ns_backend
    """.split()  # noqa: SIM905
NOT_IN_THE_WEIGHTS = ("block_size", "dropout", "embed_std")  # fine-tuning may change these


def inherited_settings(asked: dict[str, Any]) -> dict[str, Any]:
    """What an earlier run settles, so that the command line need not repeat it."""
    init_from = asked.get("init_from", "scratch")
    if init_from == "resume":
        saved = saved_settings(checkpoint.find_run(asked.get("out_dir", "")))
        if saved["optimizer"].endswith(".py") and "optimizer" not in asked:
            raise UserError(  # a stranger's run could name any file
                f"this run uses the plug-in {saved['optimizer']}, which is code: "
                f"if you trust it, add --optimizer={saved['optimizer']}"
            )
        return saved | {"out_dir": "", "overwrite": False, "quiet": False}
    if init_from == "scratch":
        return {}
    source = checkpoint.find(init_from)
    return {name: source.settings[name] for name in (*source.model_config, "tokenizer", "dataset")}


def saved_settings(run: Path) -> dict[str, Any]:
    if checkpoint.steps(run):
        return checkpoint.find(run).settings
    if not checkpoint.is_a_run(run):
        raise UserError(f"there is no run to resume in {run}")
    return json.loads((run / "config.json").read_bytes())  # it was stopped before its first save


def origin(cfg: Any, run: Path) -> tuple[Checkpoint | None, bool]:
    """The checkpoint to start from, if any, and whether it is this run's own."""
    init_from = cfg.init_from
    if init_from == "resume":
        saved = saved_settings(run)
        refuse_changes(cfg, saved, set(saved) - set(MAY_CHANGE), f"resume {run}")
        if checkpoint.steps(run):
            own = checkpoint.find(run)
            finished = own.step == own.settings["max_iters"]
            if cfg.max_iters < own.step + (not finished):
                raise UserError(f"max_iters={cfg.max_iters}, but {run} has done {own.step} steps")
            return own, True
        init_from = saved["init_from"]
    if init_from == "scratch":
        return None, False
    source = checkpoint.find(init_from)
    if source.path.parent.parent.resolve() == run.resolve():
        raise UserError(f"init_from and out_dir are both {run}: use init_from=resume to go on")
    fixed = {*source.model_config, "tokenizer"} - set(NOT_IN_THE_WEIGHTS)
    refuse_changes(cfg, source.settings, fixed, f"start from {init_from}")
    return source, False


def refuse_changes(cfg: Any, saved: dict[str, Any], names: set[str], action: str) -> None:
    now = json.loads(json.dumps(asdict(cfg)))  # tuples come back from JSON as lists
    changed = [name for name in now if name in names and now[name] != saved[name]]
    if changed:
        listed = ", ".join(f"{name}={now[name]} (it has {saved[name]})" for name in changed)
        raise UserError(f"cannot {action} with {listed}")
