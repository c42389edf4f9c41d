"""Write a run in the formats of other programs."""

from nanokimi.export.command import ExportSettings, export
from nanokimi.export.destination import write_folder
from nanokimi.export.weights import BLOCK_NAMES, NAMES, config_json, padding, rename

__all__ = [
    "BLOCK_NAMES",
    "NAMES",
    "ExportSettings",
    "config_json",
    "export",
    "padding",
    "rename",
    "write_folder",
]
