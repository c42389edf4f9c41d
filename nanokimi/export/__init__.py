"""Write a run in the formats of other programs."""

from nanokimi.export.command import ExportSettings, export, write
from nanokimi.export.destination import destination_for

__all__ = ["ExportSettings", "destination_for", "export", "write"]
