"""Write a run in the formats of other programs."""

from nanokimi.export.command import ExportSettings, destination_for, export, write

__all__ = ["ExportSettings", "destination_for", "export", "write"]
