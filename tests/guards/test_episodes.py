import pickle

import pytest
from pandas import read_csv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from tests.guards.helpers import ignore_warnings
from tests.helpers import (
    NAN,
    CallAt,
    ThirdPartyVecEnv,
    Tracer,
    TransformWrapper,
    build_tiny_model,
    create_tracer_envs,
    get_messages,
)


def create_monitored_envs(kind, vec_env, *fault_schedules):
    def make_env(index):
        env = Tracer(index, lambda step: {"reward": 1.0, "info": {"is_success": True}, **fault_schedules[index](step)})
        return Monitor(env, f"{index}.monitor.csv") if kind == "Monitor" else env

    env = vec_env([lambda index=index: make_env(index) for index in range(len(fault_schedules))])
    return env if kind == "Monitor" else VecMonitor(env, "0.monitor.csv")


class RecordReturns(CallAt):
    """Collects the returns that a callback sees."""

    def _on_step(self):
        self.action.extend(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
        return True


@ignore_warnings
@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize("kind", ["Monitor", "VecMonitor"])
@pytest.mark.parametrize(
    ("vec_env", "fault", "step"),
    [
        (DummyVecEnv, "obs", 17),
        (DummyVecEnv, "obs", 24),
        (DummyVecEnv, "reward", 24),
        (ThirdPartyVecEnv, "obs", 17),
        (ThirdPartyVecEnv, "reward", 17),
        (lambda envs: TransformWrapper(DummyVecEnv(envs)), "reward", 17),
    ],
)
def test_fault_truncated_episode_is_excluded_from_logged_means(name, kind, vec_env, fault, step):
    env = create_monitored_envs(
        kind, vec_env, lambda current_step: {fault: NAN} if current_step == step else {}, lambda current_step: {}
    )
    model = build_tiny_model(name, env, **({"learning_starts": 999} if name == "SAC" else {"n_epochs": 1}))
    model.set_logger(configure(".", ["csv"]))
    model.learn(96, RecordReturns(0, returns := []), log_interval=None).dump_logs()
    row = read_csv("progress.csv").iloc[-1]
    assert (row["rollout/ep_rew_mean"], row["rollout/ep_len_mean"], row["rollout/stop_reason_fault"]) == (12, 12, 1 / 8)
    assert returns == [12] * 7 and len(model.ep_success_buffer) == 7
    # A Monitor inside a third-party VecEnv is out of reach.
    if (vec_env, kind) != (ThirdPartyVecEnv, "Monitor"):
        assert set(read_csv("0.monitor.csv", skiprows=1)["r"]) == {12}


@pytest.mark.parametrize("kind", ["Monitor", "VecMonitor"])
@pytest.mark.parametrize("vec_env", [DummyVecEnv, ThirdPartyVecEnv])
def test_means_are_none_only_while_faults_truncate_every_episode(kind, vec_env):
    fault_schedules = [lambda step: {"obs": NAN} if 48 < step < 144 and step % 12 == 6 else {}] * 2
    model = build_tiny_model(
        "PPO", create_monitored_envs(kind, vec_env, *fault_schedules), stats_window_size=6, n_epochs=1
    )
    model.set_logger(configure(".", ["csv"]))
    with pytest.warns(Warning) as caught:
        model.learn(384)
    log = read_csv("progress.csv").set_index("time/total_timesteps")
    assert len([text for text in get_messages(caught, UserWarning) if "biased" in text]) == 1
    assert log.loc[[96, 384], "rollout/ep_rew_mean"].tolist() == [12, 12]
    if vec_env is ThirdPartyVecEnv:
        assert log.loc[256, ["rollout/ep_rew_mean", "rollout/success_rate"]].isna().all()


@ignore_warnings
@pytest.mark.parametrize("name", ["A2C", "DQN"])
def test_truncated_episodes_evict_old_entries_from_the_stats_window(name):
    env = create_tracer_envs(name, {"faults": lambda step: {"reward": NAN} if step > 48 and step % 4 == 0 else {}})
    model = build_tiny_model(name, env, stats_window_size=6)
    counts = [len(model.learn(steps, reset_num_timesteps=False).ep_info_buffer) for steps in (48, 16, 16)]
    assert counts == [4, 2, 0]


@ignore_warnings
def test_vec_monitor_with_info_keywords_accepts_a_dropped_step():
    faults = {5: {"obs": NAN}, 17: {"info": {"score": 3}}}
    env = VecMonitor(DummyVecEnv([lambda: Tracer(faults=faults)]), info_keywords=("score",))
    assert [episode["score"] for episode in build_tiny_model("SAC", env).learn(20).ep_info_buffer] == [3]


@ignore_warnings
def test_info_of_a_dropped_step_is_pickled_without_a_class_of_this_package():
    env, infos = VecMonitor(DummyVecEnv([lambda: Tracer(faults={5: {"obs": NAN}})])), []
    build_tiny_model("A2C", env).learn(16, lambda variables, _: infos.extend(variables["infos"]) or True)
    content = pickle.dumps(infos[4])
    assert b"sb3_safe" not in content and pickle.loads(content)["left_out"] and "episode" not in infos[4]


def test_stop_reason_set_by_the_env_is_not_a_fault():
    env = create_tracer_envs("SAC", {"faults": lambda step: {"info": {"stop_reason": "fault"}}})
    assert len(build_tiny_model("SAC", env, stats_window_size=2).learn(24).ep_info_buffer) == 2
