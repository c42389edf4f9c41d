"""nanokimi as a library: `from nanokimi import Muon`. The code is in the top-level files."""

from importlib import import_module
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE / "_repo" if (_HERE / "_repo").is_dir() else _HERE.parent  # installed, or a clone
__path__ += [str(_HERE / "_released"), str(_ROOT)]

_EXPORTS = {
    "Kimi": "model",
    "ModelConfig": "model",
    "Muon": "optimizer",
    "newton_schulz": "optimizer",
    "create_optimizer": "optimizer",
    "split_parameters": "optimizer",
    "MasterWeights": "scale.masters",
    "shard_muon": "scale.muon",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'nanokimi' has no attribute {name!r}")
    return getattr(import_module(f"nanokimi.{_EXPORTS[name]}"), name)
