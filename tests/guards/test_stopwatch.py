import pandas as pd
import pytest
from stable_baselines3.common.logger import configure

from tests.algorithms.test_drop_in import DoubledValuePolicy
from tests.differential.test_generated import SineActivation
from tests.helpers import ALL, build_tiny_model, create_tracer_envs, get_messages, get_sb3_class


@pytest.fixture
def advance_time(monkeypatch):
    """Replace ``perf_counter`` by a fake, and return a function that advances it by some seconds."""
    now = [0.0]
    for module in ("guards.stopwatch", "guards.env_validator", "rollout.collector", "algorithms.session"):
        monkeypatch.setattr(f"sb3_safe.{module}.perf_counter", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def test_shares_of_env_acting_and_update_are_logged(advance_time):
    model = build_tiny_model("PPO", create_tracer_envs("PPO", {"faults": lambda _: advance_time(2) or {}}), n_epochs=1)
    model.policy.action_net.register_forward_hook(lambda module, *_: advance_time(8 if module.training else 1))
    model.set_logger(configure(".", ["csv"]))
    model.learn(48, lambda *_: advance_time(0.5) or True)
    shares = pd.read_csv("progress.csv").iloc[-1][["time/env_share", "time/acting_share", "time/update_share"]]
    assert shares.tolist() == [32 / 64, 16 / 64, 8 / 64]


def call_sb3_train(model):
    get_sb3_class("PPO").train(model)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"policy": DoubledValuePolicy}, r"evaluate_actions \(.*test_drop_in.py, line \d+\).*Move that code"),
        (
            {"cls": type("UserDefinedPPO", (type(build_tiny_model("PPO")),), {"train": call_sb3_train})},
            r"train \(.*test_stopwatch.py, line \d+\)",
        ),
    ],
)
def test_long_eager_run_warns_once_with_the_cause(settings, advice, advance_time):
    model = build_tiny_model("PPO", **settings)
    model.policy.log_std.register_hook(lambda _: advance_time(5))
    with pytest.warns(UserWarning, match=f"The update takes 100%.*{advice}") as caught:
        model.learn(320)
    assert len(get_messages(caught, UserWarning)) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("settings", "seconds"),
    [({"policy": DoubledValuePolicy}, 1), ({"policy_kwargs": {"activation_fn": SineActivation}}, 9)],
)
def test_slow_run_warning_skips_short_and_captured_runs(settings, seconds, advance_time):
    model, steps = build_tiny_model("PPO", **settings), []
    model.policy.log_std.register_hook(lambda _: steps.append(advance_time(seconds)))
    model.learn(320)
    assert len(steps) == 60


@pytest.mark.parametrize("name", ALL)
def test_verbose_prints_the_mode_of_each_function(name, capsys):
    build_tiny_model(name, verbose=1).learn(320 if name == "A2C" else 160, log_interval=None)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("sb3_safe: ")]
    captured = {line.split(" runs as a captured graph")[0] for line in lines if " runs as a captured graph" in line}
    assert "sb3_safe: the update" in captured and captured & {"sb3_safe: acting", "sb3_safe: predict"}
    assert len(lines) == len(set(lines)) == len(captured) + (name == "TRPO")
