"""A checkpoint as DeepSeek-V3, if that gives the logits of the model that was trained.

The weights' names do not settle it: a new activation changes none of them. So the reference
forward pass runs on what would be written, and must agree with the checkpoint's probe.
"""

from nanokimi.errors import UserError
from nanokimi.export import reference
from nanokimi.export.tokenizer import Json
from nanokimi.export.weights import ONLY_STOCK, config_json, rename
from nanokimi.notes import note
from nanokimi.packing import Tensors
from nanokimi.run import changes, probe
from nanokimi.run.checkpoint import Checkpoint


def as_deepseek(
    saved: Checkpoint, weights: Tensors, expected: probe.Probe | None
) -> tuple[Json, Tensors]:
    """The config and the weights to export. No code is run that the run holds or names."""
    trained = f"{saved.run} was trained with model={saved.settings.get('model', 'k2')}"
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UserError(f"{saved.path} has weights that are not finite: export another checkpoint")
    expected = expected or probe_of_model_py(saved, weights)
    try:
        config = config_json(saved.model_config, saved.tokenizer["eot"])
        renamed = rename(weights, saved.model_config)
        agrees = gives(expected, config, renamed)
    except UserError as error:
        raise UserError(f"{trained}, and {error}") from None
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{trained}, which is not DeepSeek-V3 ({error!r}). {ONLY_STOCK}") from None
    if not agrees:
        code = "whose code then gave" if saved.probe else "and today's model.py gives"
        raise UserError(
            f"{trained}, {code} other logits than DeepSeek-V3 gives with the same weights. "
            + ONLY_STOCK
        )
    return config, renamed


def gives(expected: probe.Probe, config: Json, weights: Tensors) -> bool:
    biases = {name: w for name, w in weights.items() if name.endswith("e_score_correction_bias")}
    return any(
        expected.matches(reference.logits(config, weights | nudged, expected.tokens))
        for nudged in probe.tie_breaks(biases)
    )


def probe_of_model_py(saved: Checkpoint, weights: Tensors) -> probe.Probe:
    """The first release kept none, and had no other model."""
    note(f"{saved.path} has no probe, so export assumes that model.py is the code that trained it")
    model = changes.rebuild("k2", saved.model_config, seed=0)
    changes.load_weights(saved, model, weights)
    return probe.of_model(model, saved.model_config["vocab_size"], saved.model_config["block_size"])
