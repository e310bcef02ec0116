"""Checks for set-ups that are finite and cannot work. ``table.py`` lists them all."""
