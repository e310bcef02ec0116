"""A breakpoint in SB3's code must be reached, although a graph runs none of that code."""

import bdb
import sys

import pytest
from stable_baselines3.common.policies import ActorCriticPolicy

from tests.helpers import build_tiny_model, count_launches

WATCHED = ActorCriticPolicy.forward.__code__, ActorCriticPolicy.evaluate_actions.__code__


@pytest.fixture
def model():
    """One that has its graphs before any tool starts."""
    model = build_tiny_model("PPO").learn(96)
    assert count_launches(model, "acting") and count_launches(model, "update")
    return model


def count_launches_in_next_rollout(model):
    before = count_launches(model, "acting") + count_launches(model, "update")
    model.learn(32, reset_num_timesteps=False)
    return count_launches(model, "acting") + count_launches(model, "update") - before


def test_debugger_suspends_graph_launches(model):
    seen, previous = [], sys.gettrace()

    class Debugger(bdb.Bdb):
        def trace_dispatch(self, frame, event, argument):
            seen.append(frame.f_code)

    sys.settrace(Debugger().trace_dispatch)
    try:
        assert count_launches_in_next_rollout(model) == 0
    finally:
        sys.settrace(previous)
    assert list(map(seen.count, WATCHED)) == [16, 6] and count_launches_in_next_rollout(model) == 22


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in Python 3.12")
def test_sys_monitoring_debugger_suspends_graph_launches(model):
    sys.monitoring.use_tool_id(sys.monitoring.DEBUGGER_ID, "a debugger")
    try:
        assert count_launches_in_next_rollout(model) == 0
    finally:
        sys.monitoring.free_tool_id(sys.monitoring.DEBUGGER_ID)


@pytest.mark.parametrize("in_python", [False, True])
def test_coverage_is_no_debugger(model, in_python):
    measure = pytest.importorskip("coverage").Coverage(data_file=None, timid=in_python, include="*/engine/cache.py")
    with measure.collect():
        assert count_launches_in_next_rollout(model) == 22
    assert measure.get_data().measured_files()
