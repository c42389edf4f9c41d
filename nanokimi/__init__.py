"""nanokimi as a library: `from nanokimi import Muon`. The code is in the top-level files."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from nanokimi.util.imports import ROOT, TopLevelFinder

if TYPE_CHECKING:
    from model import Kimi, ModelConfig
    from nanokimi.commands.library import compare, fit, load
    from nanokimi.scale.masters import MasterWeights
    from nanokimi.scale.muon import shard_muon
    from optimizer import Muon, create_optimizer, newton_schulz, split_parameters

__path__.append(str(ROOT))
sys.meta_path.insert(0, TopLevelFinder())

# Each is imported when it is first asked for.
_MODULES = {
    "fit": "commands.library",
    "load": "commands.library",
    "Kimi": "model",
    "ModelConfig": "model",
    "Muon": "optimizer",
    "newton_schulz": "optimizer",
    "create_optimizer": "optimizer",
    "split_parameters": "optimizer",
    "MasterWeights": "scale.masters",
    "shard_muon": "scale.muon",
}
__all__ = [*_MODULES, "compare"]


def __getattr__(name: str) -> object:
    if name in ("errors", "device", "compare"):  # the reference names these modules
        return import_module(f"nanokimi.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'nanokimi' has no attribute {name!r}")
    return getattr(import_module(f"nanokimi.{_MODULES[name]}"), name)
