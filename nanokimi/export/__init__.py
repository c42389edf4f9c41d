"""Write a run in the formats of other programs."""

from nanokimi.export.command import ExportSettings, export

__all__ = ["ExportSettings", "export"]
