"""Runs one script on plain SB3 and on the Safe classes, and compares all observable results."""

import random
from collections import Counter

import numpy as np
import pytest
import torch as th

from sb3_safe.engine.launch import CompiledGraph
from tests.helpers import OFF_POLICY, build_tiny_model, create_tracer_envs, get_sb3_class


class ScriptRun:
    """One of the two runs. ``seen`` collects further values that must be equal."""

    def __init__(self, is_safe, **settings):
        self.is_safe, self.settings, self.models, self.seen = is_safe, settings if is_safe else {}, [], []
        self.launch_counts = Counter()

    def build(self, name, env=None, cls=None, policy_kwargs=(), **settings):
        # With its usual eps, Adam takes a full step on a gradient that is only rounding error.
        kwargs = {"optimizer_kwargs": {"eps": 1e-3}, **dict(policy_kwargs)}
        defaults = {"learning_rate": 1e-3, **({"n_steps": 4} if name == "A2C" else {}), **self.settings}
        cls = cls or (None if self.is_safe else get_sb3_class(name))
        model = build_tiny_model(
            name, create_tracer_envs(name) if env is None else env, cls=cls, policy_kwargs=kwargs, **defaults | settings
        )
        self.models.append((model, copy_parameters(model)))
        return model


def copy_parameters(model):
    return {name: each.detach().double().clone() for name, each in model.policy.named_parameters()}


def get_timestep_count(name):
    """Enough timesteps for a graph to be captured, to be invalidated half-way, and to be captured again."""
    return 128 if name in OFF_POLICY else 256


def _run_script(script, side):
    launch = CompiledGraph.launch

    def count_launch(graph, values):
        side.launch_counts["update" if th.is_grad_enabled() else "acting"] += 1
        return launch(graph, values)

    random.seed(0), np.random.seed(0), th.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledGraph, "launch", count_launch)
        script(side)
    return th.rand(1).item(), np.random.rand(), random.random()


def _compute_distance(left, right):
    return float(sum((left[key] - right[key]).square().sum() for key in left.keys() & right.keys())) ** 0.5


def assert_same_results(script, captured_parts=("acting", "update"), tolerance=1e-3, **settings):
    """Compare the weights, relative to the distance trained, the logs, the random streams and ``side.seen``.

    :param captured_parts: The parts that must have run as a graph, so that the comparison covers the fast path
    """
    reference, safe_side = ScriptRun(False), ScriptRun(True, **settings)
    assert _run_script(script, reference) == _run_script(script, safe_side), "The random streams differ."
    for (expected, start), (actual, _) in zip(reference.models, safe_side.models, strict=True):
        trained_distance = _compute_distance(copy_parameters(expected), start)
        error = _compute_distance(copy_parameters(actual), copy_parameters(expected))
        assert trained_distance and error <= tolerance * trained_distance
        logs = {key: value for key, value in expected.logger.name_to_value.items() if key.startswith("train/")}
        assert {key: actual.logger.name_to_value[key] for key in logs} == pytest.approx(logs, rel=2e-2, abs=1e-2)
    np.testing.assert_allclose(np.array(safe_side.seen, float), np.array(reference.seen, float), rtol=1e-2, atol=1e-3)
    assert all(safe_side.launch_counts[part] >= 5 for part in captured_parts), safe_side.launch_counts
    return safe_side
