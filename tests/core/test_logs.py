import csv
import json
from pathlib import Path

import pytest
from stable_baselines3.common.logger import DISABLED, configure
from stable_baselines3.common.vec_env import DummyVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import ALL, NAN, ON_POLICY, CallAt, Tracer, build_tiny_model, create_tracer_envs, get_sb3_class


@pytest.mark.parametrize("name", [*ON_POLICY, "SAC"])
def test_return_is_none_in_every_writer_until_an_episode_has_ended(name, capsys):
    model = build_tiny_model(name, create_tracer_envs(name, length=999))
    model.set_logger(configure(".", ["stdout", "csv", "json", "tensorboard"]))
    model.learn(32, log_interval=None).dump_logs()
    model.logger.close()
    with open("progress.csv") as file:
        assert next(csv.DictReader(file))["rollout/ep_rew_mean"] == ""
    assert json.loads(Path("progress.json").read_text())["rollout/ep_len_mean"] is None
    assert ["ep_rew_mean", "None"] in [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines()]
    tags = EventAccumulator(".").Reload().Tags()["scalars"]
    assert "time/fps" in tags and "rollout/ep_rew_mean" not in tags


@pytest.mark.parametrize("name", ON_POLICY)
def test_undefined_explained_variance_is_none(name):
    model = build_tiny_model(name).learn(32, CallAt("rollout_end", lambda model: model.rollout_buffer.returns.fill(1)))
    assert model.logger.name_to_value["train/explained_variance"] is None


@pytest.mark.parametrize("name", ALL)
def test_log_contains_all_sb3_keys_with_equal_values(name):
    expected = build_tiny_model(name, cls=get_sb3_class(name)).learn(32, log_interval=None).logger.name_to_value
    actual = build_tiny_model(name, fast=False).learn(32, log_interval=None).logger.name_to_value
    assert {key: actual[key] for key in expected} == pytest.approx(dict(expected), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize("disabled", [False, True])
def test_record_mean_accepts_nan(name, disabled):
    class RecordMeanCallback(CallAt):
        def _on_step(self):
            self.logger.record_mean("train/custom", NAN if self.n_calls == self.at else 1.0)
            return True

    model = build_tiny_model(name)
    model.set_logger(configure(".", ["json"]))
    if disabled:
        model.logger.set_level(DISABLED)
    model.learn(128, RecordMeanCallback(5, None), log_interval=2)
    means = [json.loads(line)["train/custom"] for line in Path("progress.json").read_text().splitlines()]
    assert means == [] if disabled else means[0] is None and means[1] == pytest.approx(1)


def test_missing_monitor_is_reported():
    with pytest.warns(UserWarning, match="Monitor"):
        build_tiny_model("PPO", DummyVecEnv([Tracer])).learn(16)
