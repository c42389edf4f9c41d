"""Forwards for released names that have moved. This folder is on the path of the package."""
