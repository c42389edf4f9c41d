"""Plumbing for every layer: errors, notes, atomic files, devices, imports, text and plots."""
