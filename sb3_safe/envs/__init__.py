"""Env wrappers and vectorized envs."""
