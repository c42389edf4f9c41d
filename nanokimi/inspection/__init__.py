"""Look inside a run: what its model does with a text, figures of its records, and one page."""

from nanokimi.inspection.page import Page, encode, render, window_of
from nanokimi.inspection.trace import attention

__all__ = ["Page", "attention", "encode", "render", "window_of"]
