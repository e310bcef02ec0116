"""Our rollout loop calls the user's code as SB3's does."""

import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common import on_policy_algorithm
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe import FaultWarning
from tests.helpers import (
    DISCRETE,
    INF,
    NAN,
    CallAt,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_sb3_class,
    record_trained_samples,
)


class RecordLocals(BaseCallback):
    def __init__(self):
        super().__init__()
        self.snapshots = []

    def _on_step(self):
        self.snapshots.append(dict(self.locals))
        return True

    _on_rollout_end = _on_step


@pytest.mark.parametrize("name", ["PPO", "MaskablePPO", "RecurrentPPO"])
def test_locals_have_sb3s_names_and_values(name):
    expected, actual = RecordLocals(), RecordLocals()
    build_tiny_model(name, cls=get_sb3_class(name)).learn(64, expected)
    build_tiny_model(name, fast=False).learn(64, actual)
    for expected_locals, actual_locals in zip(expected.snapshots, actual.snapshots, strict=True):
        assert expected_locals.keys() == actual_locals.keys()
        for key, value in expected_locals.items():
            if isinstance(value, (th.Tensor, np.ndarray, np.generic, int, tuple)):
                assert type(actual_locals[key]) is type(value)
                th.testing.assert_close(actual_locals[key], value, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "settings"), [("A2C", {"use_sde": True, "sde_sample_freq": 5}), ("MaskablePPO", {}), ("RecurrentPPO", {})]
)
def test_user_code_is_called_in_sb3s_order(name, settings):
    def record_calls(cls):
        calls, callback, model = [], RecordLocals(), build_tiny_model(name, cls=cls, **settings)
        methods = {
            model.policy: ("forward", "predict_values", "obs_to_tensor", "set_training_mode", "reset_noise"),
            model.rollout_buffer: ("reset", "add", "compute_returns_and_advantage"),
            model.env: ("step", "env_method"),
            callback: ("on_rollout_start", "update_locals", "on_step", "on_rollout_end"),
            model: ("_update_info_buffer",),
        }
        for owner, method_names in methods.items():
            for method in (getattr(owner, each) for each in method_names if hasattr(owner, each)):

                def record_and_call(*args, method=method, **kwargs):
                    calls.append((method.__name__, len(args), sorted(kwargs)))
                    return method(*args, **kwargs)

                setattr(owner, method.__name__, record_and_call)
        model.learn(64, callback)
        return calls[calls.index(("set_training_mode", 1, [])) :]

    assert record_calls(None) == record_calls(get_sb3_class(name))


def test_forward_hook_on_the_policy_fires_at_every_step():
    model, outputs = build_tiny_model("PPO"), []
    model.learn(96, CallAt(20, lambda _: model.policy.register_forward_hook(lambda *args: outputs.append(args[2]))))
    assert len(outputs) == 28


def test_replaced_helper_of_sb3s_loop_is_used_and_faults_are_still_dropped(monkeypatch, capsys):
    monkeypatch.setattr(on_policy_algorithm, "obs_as_tensor", lambda obs, device: th.as_tensor(obs, device=device) * 2)
    assert th.equal(
        *(
            flatten_weights(build_tiny_model("PPO", **each).learn(32))
            for each in ({"cls": get_sb3_class("PPO")}, {"fast": False})
        )
    )
    model = build_tiny_model("PPO", create_tracer_envs("PPO", {}, {"faults": {6: {"reward": NAN}}}), verbose=1)
    with pytest.warns(FaultWarning):
        assert np.argwhere(model.learn(32).sample_filter.left_out).tolist() == [[5, 1]]
    assert "acting runs eagerly, because collect_rollouts" in capsys.readouterr().out


def test_advantages_that_a_callback_computes_again_still_skip_a_dropped_step():
    def recompute(model):
        buffer = model.rollout_buffer
        buffer.rewards += 1
        buffer.compute_returns_and_advantage(th.zeros(1), np.ones(1, bool))
        assert buffer.returns[4, 0] == pytest.approx(buffer.rewards[4, 0] + 0.99 * buffer.values[5, 0])

    with pytest.warns(FaultWarning):
        model = build_tiny_model("PPO", create_tracer_envs("PPO", {"faults": {6: {"reward": NAN}}})).learn(
            16, CallAt("rollout_end", recompute)
        )
    assert "compute_returns_and_advantage" not in vars(model.rollout_buffer)


class SelfGatheringBuffer(RolloutBuffer):
    def _get_samples(self, *_):
        raise NotImplementedError

    def get(self, batch_size=None):
        for name in ("observations", "actions", "values", "log_probs", "advantages", "returns"):
            setattr(self, name, getattr(self, name) if self.generator_ready else getattr(self, name)[:, 0])
        self.generator_ready = True
        yield RolloutBuffer._get_samples(self, np.arange(self.buffer_size))


def test_buffer_that_gathers_its_own_samples_keeps_training_after_a_fault():
    model = build_tiny_model(
        "PPO", create_tracer_envs("PPO", {"faults": {6: {"obs": NAN}}}), rollout_buffer_class=SelfGatheringBuffer
    )
    with pytest.warns(FaultWarning), pytest.warns(UserWarning, match="Dropped steps stay in the minibatches"):
        assert model.learn(16).rollout_buffer.advantages[5] == 0 and model._n_updates == 3


def test_buffer_with_its_own_order_never_yields_a_dropped_step():
    class KeywordBuffer(RolloutBuffer):
        def get(self, batch_size=None):
            if not self.generator_ready:
                for name in ("observations", "actions", "values", "log_probs", "advantages", "returns"):
                    setattr(self, name, self.swap_and_flatten(getattr(self, name)))
                self.generator_ready = True
            for start in range(0, self.buffer_size, batch_size):
                batch = self._get_samples(batch_inds=np.arange(start, start + batch_size))
                yield batch._replace(returns=batch.returns / 2)

    env = create_tracer_envs("PPO", {"faults": {6: {"obs": NAN}}})
    batches = record_trained_samples(
        model := build_tiny_model("PPO", env, batch_size=8, rollout_buffer_class=KeywordBuffer)
    )
    with pytest.warns(FaultWarning):
        model.learn(16)
    assert [[step for _, step, _ in batch] for batch in batches[:2]] == [[0, 1, 2, 3, 4, 6, 7, 8], [*range(9, 16)]]


class BatchedEnv(VecEnv):
    """Steps all its envs at once. Only env 0 ever ends an episode."""

    render_mode = None

    def __init__(self, env_count):
        super().__init__(env_count, spaces.Box(-INF, INF, (4,)), DISCRETE)

    def reset(self):
        return np.ones((self.num_envs, 4), np.float32)

    def step_async(self, actions):
        pass

    def step_wait(self):
        infos = [{"episode": None} for _ in range(self.num_envs)]
        infos[0] = {"terminal_observation": np.ones(4), "TimeLimit.truncated": True, "episode": {"r": 1.0, "l": 1}}
        return self.reset(), np.ones(self.num_envs, np.float32), np.arange(self.num_envs) == 0, infos

    def get_attr(self, *_):
        return [None] * self.num_envs

    env_is_wrapped = env_method = set_attr = close = get_attr


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["A2C", "DQN"])
def test_guards_run_no_python_code_per_env(name):
    def count_lines(env_count):
        lines = []

        def trace(frame, event, _):
            if frame.f_globals["__name__"].startswith(("sb3_safe.guards", "sb3_safe.rollout", "sb3_safe.algorithms")):
                lines.append(event)
                return trace
            return None

        model = build_tiny_model(
            name, BatchedEnv(env_count), fast=False, **({"learning_starts": 10**6} if name == "DQN" else {})
        )
        previous_trace = sys.gettrace()
        sys.settrace(trace)
        try:
            model.learn(16 * env_count)
        finally:
            sys.settrace(previous_trace)
        return len(lines)

    assert count_lines(1000) < count_lines(100) + 900


def build_model_past_initial_sampling():
    model = build_tiny_model("A2C", n_steps=64)
    while model.learn(64, reset_num_timesteps=False)._sb3_safe.diagnostics.is_sampling:
        pass
    return model


@pytest.mark.parametrize("owner", ["model", "class"])
def test_info_update_assigned_during_a_rollout_is_called_at_each_step(owner, monkeypatch):
    model, timesteps = build_model_past_initial_sampling(), []
    start = model.num_timesteps + 5 * model.n_envs
    target = model if owner == "model" else BaseAlgorithm

    def assign_method(*_):
        if model.num_timesteps == start:
            monkeypatch.setattr(target, "_update_info_buffer", lambda *_: timesteps.append(model.num_timesteps))
        return True

    model.learn(256, assign_method, reset_num_timesteps=False)
    assert timesteps == list(range(start, model.num_timesteps + 1, model.n_envs))


def test_episode_info_without_a_done_is_recorded():
    model = build_model_past_initial_sampling()
    model.ep_info_buffer.clear()

    def add_episode(variables, _):
        if not variables["dones"].any():
            variables["infos"][0]["episode"] = {"r": 12345.0, "l": 1}
        return True

    model.learn(64, add_episode, reset_num_timesteps=False)
    assert {"r": 12345.0, "l": 1} in model.ep_info_buffer
