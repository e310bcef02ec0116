"""Atomic files, the checkpoint directory and signals."""
