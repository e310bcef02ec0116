"""Losses, KL and advantages: tensors in, tensors out."""
