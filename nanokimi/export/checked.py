"""A checkpoint as DeepSeek-V3, if that gives the logits of the model that was trained.

The weights' names do not settle it: a new activation changes none of them. So the reference
forward pass runs on what would be written, and must agree with the checkpoint's probe.
"""

import torch

from nanokimi.errors import UserError
from nanokimi.export import reference
from nanokimi.export.tokenizer import Json
from nanokimi.export.weights import ONLY_STOCK, Tensors, config_json, rename
from nanokimi.notes import note
from nanokimi.plugins import models
from nanokimi.run import probe
from nanokimi.run.checkpoint import Checkpoint


def as_deepseek(saved: Checkpoint, weights: Tensors) -> tuple[Json, Tensors]:
    """The config and the weights to export. No code is run that the run holds or names."""
    model_name = saved.settings.get("model", "k2")
    trained = f"{saved.run} was trained with model={model_name}"
    with saved.reading():
        eot = saved.tokenizer["eot"]

    try:
        config = config_json(saved.model_config, eot)
        expected_shapes = reference.shapes(config)
    except (KeyError, TypeError):
        raise UserError(f"{trained}, which is not DeepSeek-V3. {ONLY_STOCK}") from None

    try:
        renamed = rename(weights, saved.model_config)
    except UserError as error:
        raise UserError(f"{trained}, and {error}") from None
    shapes = {name: tuple(tensor.shape) for name, tensor in renamed.items()}
    for name in sorted(shapes | expected_shapes):
        if shapes.get(name) != expected_shapes.get(name):
            raise UserError(
                f"{trained}, whose {name} is {shapes.get(name, 'absent')} where DeepSeek-V3's is "
                f"{expected_shapes.get(name, 'absent')}. {ONLY_STOCK}"
            )

    if not all(tensor.isfinite().all() for tensor in renamed.values()):
        raise UserError(f"{saved.path} has weights that are not finite: export another checkpoint")

    if saved.probe:
        if not _gives(saved.probe, config, renamed):
            raise UserError(
                f"{trained}, whose code then gave other logits than DeepSeek-V3 gives with the "
                f"same weights. {ONLY_STOCK}"
            )
    elif model_name == "k2":
        _check_against_model_py(saved, weights, config, renamed)
    else:
        raise UserError(f"{trained} and has no probe, so an export of it cannot be checked")
    return config, renamed


def _gives(expected: probe.Probe, config: Json, weights: Tensors) -> bool:
    biases = {name: w for name, w in weights.items() if name.endswith("e_score_correction_bias")}
    return any(
        expected.matches(reference.logits(config, weights | nudged, expected.tokens))
        for nudged in probe.tie_breaks(biases)
    )


def _check_against_model_py(
    saved: Checkpoint, weights: Tensors, config: Json, renamed: Tensors
) -> None:
    """Without a probe, model.py as it stands is the only evidence of what was trained."""
    edited = UserError(
        f"{saved.path} has no probe of the code that trained it, and model.py does not compute "
        "DeepSeek-V3 from its weights. If model.py was edited after this run, restore it and "
        "export again. If the run was trained with that edit, it cannot be exported"
    )
    model = models.new_model("k2", saved.model_config)
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        raise edited from None
    tokens = probe.fixed_tokens(config["vocab_size"], config["max_position_embeddings"])
    logits = probe.logits_of(model, torch.tensor([tokens]))[0]
    if not _gives(probe.of_logits(tokens, logits), config, renamed):
        raise edited
    note(f"{saved.path} has no probe, so export assumes that model.py is the code that trained it")
