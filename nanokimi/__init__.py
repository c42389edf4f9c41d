"""nanokimi as a library: `from nanokimi import Muon`. The method is in the top-level files."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import load_dataset, train_batch
    from model import Kimi, ModelConfig
    from nanokimi.api import compare, fit, load
    from nanokimi.scale.masters import MasterWeights
    from nanokimi.scale.muon import shard_muon
    from optimizer import Muon, create_optimizer, newton_schulz, split_parameters

__all__ = [
    "fit", "load", "compare", "Kimi", "ModelConfig", "Muon", "newton_schulz", "create_optimizer",
    "split_parameters", "MasterWeights", "shard_muon", "load_dataset", "train_batch",
]  # fmt: skip
_MODULES = {
    **dict.fromkeys(["fit", "load", "compare"], "api"),
    "MasterWeights": "scale.masters",
    "shard_muon": "scale.muon",
}


def __getattr__(name: str) -> object:
    """Each name is imported when it is first asked for."""
    if name in ("errors", "device", "model", "optimizer"):
        return import_module(f"nanokimi.{name}")
    if name in _MODULES:
        return getattr(import_module(f"nanokimi.{_MODULES[name]}"), name)
    if name not in __all__:
        raise AttributeError(f"module 'nanokimi' has no attribute {name!r}")
    loader = import_module("nanokimi.loader")
    if name in ("load_dataset", "train_batch"):
        return getattr(loader.top_level("data"), name)
    [file] = [file for file, names in loader.EXPORTS.items() if name in names]
    return getattr(loader.top_level(file), name)
