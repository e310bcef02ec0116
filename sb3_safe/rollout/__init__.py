"""Collects experience: the on-policy rollout loop, and the calls of the policy in it and in ``predict``."""
