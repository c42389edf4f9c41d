"""What a run takes from an earlier one, and which settings may differ from it."""

import os
from contextlib import suppress
from pathlib import Path

from nanokimi.errors import UserError
from nanokimi.files import as_json, read_json
from nanokimi.notes import note
from nanokimi.outputs import is_a_run
from nanokimi.plugins import given, models, optimizers
from nanokimi.run import changes, checkpoint, folder
from nanokimi.run.checkpoint import Checkpoint, upgraded
from nanokimi.settings import Config

# With another value for one of these, or one that the model declares, the saved weights would
# mean something else.
IN_THE_WEIGHTS = {
    "tokenizer", "vocab_size", "n_embd", "head_dim", "rope_dim", "kv_rank", "q_rank", "rope_theta",
    "mlp_dim", "n_dense_layers", "n_experts", "experts_per_token", "expert_dim",
}  # fmt: skip
# And so would the rest of the saved state. Any other setting may change, one that you add too.
IN_THE_RUN = IN_THE_WEIGHTS | {
    "n_layer", "n_head", "block_size", "embed_std", "seed", "optimizer", "optimizer_args",
    "momentum", "nesterov", "ns_steps", "ns_coefficients", "beta1", "beta2", "size",
    "documents", "val_split", "eval_overlap",
}  # fmt: skip
FOR_ONE_COMMAND: dict = dict(out_dir="", overwrite=False, quiet=False, accept_code_change=False)


def inherited_settings(asked: dict) -> dict:
    """What an earlier run settles, so that the command line need not repeat it."""
    init_from = asked.get("init_from") or "scratch"
    if init_from == "scratch":
        return {}
    if init_from == "resume":
        run = checkpoint.find_run(asked.get("out_dir", ""))
        source = checkpoint.find(run) if folder.steps(run) else None
        inherited = saved_settings(run) | FOR_ONE_COMMAND
        if given.is_class(inherited["optimizer"]) and "optimizer" not in asked:
            given.find(inherited["optimizer"], "optimizer")  # which says what to pass
        if optimizers.is_others_code(inherited["optimizer"]) and "optimizer" not in asked:
            raise UserError(  # a stranger's run could name any file or package
                f"this run uses the plug-in {inherited['optimizer']}, which is code: "
                f"if you trust it, add --optimizer={inherited['optimizer']}"
            )
    else:
        source = checkpoint.find(init_from, "best")
        run = source.run
        names = {*source.model_config, "model", "tokenizer", "dataset"}
        if is_same_dataset(asked.get("dataset"), source):  # so that validation stays unseen
            names |= {"encoding", "text_field", "documents", "val_split"}
        inherited = {name: value for name, value in source.settings.items() if name in names}
        if source.reads_lines:
            inherited.setdefault("documents", "lines")
    if "model" not in asked:
        inherited["model"] = models.trusted(inherited.get("model", "k2"), run)
    if source:
        inherited = source.exact(inherited) | {"dataset": found_again(inherited["dataset"], source)}
    return inherited


def is_same_dataset(dataset: str | None, source: Checkpoint) -> bool:
    if dataset is None or dataset == source.settings["dataset"]:
        return True
    return os.path.realpath(os.path.expanduser(dataset)) == source.meta.get("dataset_path")


def found_again(dataset: str, source: Checkpoint) -> str:
    """A relative path means the file that it meant when the run was trained, if that is there."""
    path = source.meta.get("dataset_path")
    if dataset != source.settings["dataset"] or not path:
        return dataset
    if not os.path.exists(path):
        copy = source.run / source.meta.get("code", "code") / Path(path).name  # of fit's text
        return str(copy) if copy.is_file() else dataset
    return dataset if os.path.realpath(os.path.expanduser(dataset)) == path else path


def saved_settings(run: Path) -> dict:
    """config.json has the last start's, and that may have ended before its first save."""
    if not is_a_run(run):
        raise UserError(f"there is no run to resume in {run}")
    checkpointed = checkpoint.find(run).settings if folder.steps(run) else {}
    with suppress(OSError, ValueError):
        latest = read_json(run / "config.json")
        words = [latest.get("init_from"), latest.get("optimizer"), latest.get("model", "k2")]
        if all(isinstance(word, str) for word in words):
            return upgraded((checkpointed if set(latest) < set(checkpointed) else {}) | latest)
    if not checkpointed:
        raise UserError(f"{run / 'config.json'} is damaged, and the run has no checkpoint")
    return checkpointed


def origin(cfg: Config, run: Path) -> tuple[Checkpoint | None, bool]:
    """The checkpoint to start from, if any, and whether it is this run's own."""
    init_from = cfg.init_from
    if init_from == "resume":
        saved = saved_settings(run)
        if folder.steps(run):
            own = checkpoint.find(run)
            check_resumable(cfg, own)
            return own, True
        refuse_changes(cfg, saved, IN_THE_RUN, f"resume {run}")
        init_from = saved["init_from"]
    if init_from == "scratch":
        return None, False

    source = checkpoint.find(init_from, "best")
    if source.path.resolve().parent.parent == run.resolve():
        raise UserError(f"init_from and out_dir are both {run}: use init_from=resume to go on")
    refuse_changes(cfg, source.settings, IN_THE_WEIGHTS, f"start from {init_from}")
    return source, False


def check_resumable(cfg: Config, own: Checkpoint) -> None:
    lost = [name for name in own.settings if name not in cfg.values]
    if lost and not cfg.accept_code_change:
        raise UserError(
            f"{changes.lost_settings_message(own, lost)}. Put the setting back, or add "
            "--accept_code_change to go on without it"
        )
    if lost:
        note(changes.lost_settings_message(own, lost))
    refuse_changes(cfg, own.settings, IN_THE_RUN, f"resume {own.run}")
    finished = own.step == own.settings["max_iters"]
    if cfg.max_iters < own.step or (cfg.max_iters == own.step and not finished):
        raise UserError(f"max_iters={cfg.max_iters}, but {own.run} has done {own.step} steps")


def refuse_changes(cfg: Config, saved: dict, names: set[str], action: str) -> None:
    now = as_json(cfg.values)
    names = names | models.fixed_settings(cfg.model)
    changed = [name for name in now if name in names and now[name] != saved.get(name, now[name])]
    if "optimizer" in changed and is_same_plugin(now["optimizer"], saved["optimizer"]):
        changed.remove("optimizer")  # the plug-in has moved, or this is the run's copy of it
    if changed:
        listed = ", ".join(f"{name}={now[name]} (it has {saved[name]})" for name in changed)
        raise UserError(f"cannot {action} with {listed}")


def is_same_plugin(file: str, saved: str) -> bool:
    stem = "optimizer" if saved.lower() == "muon" else Path(saved).stem.lower()
    return file.endswith(".py") and Path(file).stem.lower() == stem
