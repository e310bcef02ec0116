"""What a training session patches, and how it treats user-defined subclasses and buffers."""

import copy
import inspect
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CallbackList, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils import parametrize

import sb3_safe
from sb3_safe import FaultWarning, NumericalError, SafeDQN, SafePPO
from sb3_safe.compat.patching import Patch
from tests.helpers import NAN, CallAt, build_tiny_model, create_tracer_envs, flatten_weights, get_origins, get_sb3_class


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_only_the_methods_in_the_patch_table_are_patched(name):
    def list_patches(model):
        buffer = model.rollout_buffer if name == "PPO" else model.replay_buffer
        owners = [model, *model.policy.modules(), buffer, model.env, model.env.venv, *model.env.envs[1:]]
        patched.extend(key for owner in owners for key, value in vars(owner).items() if isinstance(value, Patch))

    patched = []
    build_tiny_model(name, VecNormalize(create_tracer_envs(name))).learn(32, CallAt(9, list_patches))
    assert sorted(patched) == ["__getstate__", "env_method", "reset", "set_training_mode", "step_wait", "step_wait"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(th.jit, "trace"), reason="this torch has no TorchScript")
def test_policy_can_be_traced_in_a_callback():
    class DeterministicPolicy(th.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, observations):
            return self.policy(observations, deterministic=True)[0]

    def compare_with_trace(model):
        module = DeterministicPolicy(model.policy)
        results.append(th.equal(th.jit.trace(module, th.zeros(1, 4))(th.ones(1, 4)), module(th.ones(1, 4))))

    results = []
    build_tiny_model("PPO").learn(32, CallAt(12, compare_with_trace))
    assert results == [True]


@pytest.mark.parametrize("name", ["PPO", "MaskablePPO", "SAC"])
def test_learn_has_sb3s_signature(name):
    assert inspect.signature(getattr(sb3_safe, name).learn) == inspect.signature(get_sb3_class(name).learn)


def test_interrupted_learn_closes_its_progress_bar(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("stable_baselines3.common.callbacks.tqdm", mock.Mock())
    with pytest.raises(KeyboardInterrupt):
        build_tiny_model("PPO").learn(32, CallbackList([bar := ProgressBarCallback(), CallAt(3, interrupt)]))
    bar.pbar.close.assert_called_once()


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize("declaration", ["argument", "before super", "class attribute"])
def test_kl_coef_of_a_subclass_is_not_our_penalty(name, declaration):
    def define_subclass(base):
        class WithArgument(base):
            def __init__(self, *args, kl_coef=0.5, **kwargs):
                super().__init__(*args, **kwargs)
                self.kl_coef = kl_coef

        class BeforeSuper(base):
            def __init__(self, *args, **kwargs):
                self.kl_coef = 0.5
                super().__init__(*args, **kwargs)

        classes = {"argument": WithArgument, "before super": BeforeSuper}
        return classes.get(declaration) or type("WithAttribute", (base,), {"kl_coef": 0.5})

    expected = flatten_weights(build_tiny_model(name, cls=define_subclass(get_sb3_class(name))).learn(32))
    model = build_tiny_model(name, cls=define_subclass(getattr(sb3_safe, name)), fast=False).learn(32)
    assert (model.kl_coef, model.kl_penalty_coef) == (0.5, 0) and th.equal(flatten_weights(model), expected)


def test_kl_coef_that_a_subclass_passes_on_is_our_penalty():
    class Forwarding(SafePPO):
        def __init__(self, *args, kl_coef=0.0, **kwargs):
            super().__init__(*args, kl_coef=kl_coef, **kwargs)

    (model := build_tiny_model("PPO", cls=Forwarding, kl_coef=0.3)).save("model")
    assert [each.kl_penalty_coef for each in (model, copy.copy(model), Forwarding.load("model"))] == [0.3] * 3


def test_subclass_may_create_saved_modules_after_super_init():
    class WithModule(SafePPO):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.bonus = th.nn.Linear(4, 1)

        def _get_torch_save_params(self):
            return [*super()._get_torch_save_params()[0], "bonus"], []

    model = build_tiny_model("PPO", cls=WithModule).learn(32)
    model.bonus.bias.data.fill_(NAN)
    with pytest.raises(NumericalError, match=r"bonus\.bias"):
        model.learn(32)


@pytest.mark.parametrize("bypass", ["_store_transition", "duck-typed buffer"])
def test_user_defined_storage_gets_no_dropped_step(bypass, capsys):
    class CustomStorageDQN(SafeDQN):
        def _store_transition(self, *args):
            OffPolicyAlgorithm._store_transition(self, *args)

    class DuckTypedBuffer:
        def __init__(self, inner):
            self.add, self.sample = inner.add, inner.sample

    env = create_tracer_envs("DQN", {"faults": {5: {"obs": NAN}}})
    model = build_tiny_model("DQN", env, cls=CustomStorageDQN if bypass == "_store_transition" else None, verbose=1)
    buffer = model.replay_buffer
    if bypass == "duck-typed buffer":
        model.replay_buffer = DuckTypedBuffer(buffer)
    with pytest.warns(FaultWarning):
        model.learn(12)
    assert [step for _, step, _ in get_origins(buffer.observations[: buffer.pos, 0])] == [0, 1, 2, 3, *range(5, 12)]
    assert ("DuckTypedBuffer runs as in SB3, unguarded" in capsys.readouterr().out) == (bypass == "duck-typed buffer")


def test_duck_typed_rollout_buffer_runs_as_in_sb3(capsys):
    class DuckTypedBuffer:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    def train(**settings):
        model = build_tiny_model("PPO", verbose=1, **settings)
        model.rollout_buffer = DuckTypedBuffer(model.rollout_buffer)
        return flatten_weights(model.learn(64))

    assert th.equal(train(fast=False), train(cls=get_sb3_class("PPO")))
    assert "sb3_safe: DuckTypedBuffer runs as in SB3, unguarded" in capsys.readouterr().out


def test_buf_infos_are_those_of_the_last_step():
    env = create_tracer_envs("PPO", {"faults": lambda step: {"info": {"step": step}}})
    assert build_tiny_model("PPO", env).learn(16).env.buf_infos[0]["step"] == 16


def test_training_mode_reaches_a_child_that_is_added_to_a_leaf_module():
    model, dropout = build_tiny_model("PPO").learn(32), th.nn.Dropout(0.5)
    parametrize.register_parametrization(model.policy.action_net, "weight", dropout)
    dropout.train()
    model.predict(np.zeros(4))
    assert not dropout.training


def test_fully_masked_sub_action_is_no_fault():
    env = create_tracer_envs("MaskablePPO", action_space=spaces.MultiDiscrete([2, 3]))
    for each in env.envs:
        each.unwrapped.action_masks = lambda: np.array([True, True, False, False, False])
    model = build_tiny_model("MaskablePPO", env).learn(32)
    assert model.health.total == 0 and model.predict(np.zeros(4), action_masks=np.array([0, 1, 0, 0, 0]))[0][0] == 1


def test_few_failed_steps_across_updates_do_not_abort():
    model, step_numbers = build_tiny_model("PPO", n_steps=512, batch_size=512, n_epochs=1), iter(range(99))
    model.policy.log_std.register_hook(lambda gradient: gradient * (NAN if next(step_numbers) in (1, 2, 3) else 1))
    with pytest.warns(FaultWarning):
        assert model.learn(2048).health.counts == {"gradient": 3}


@pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning")
@pytest.mark.parametrize(("name", "kind", "key"), [("PPO", "observation", "obs"), ("A2C", "reward", "reward")])
def test_error_names_the_value_that_ignore_faults_skipped(name, kind, key):
    env = create_tracer_envs(name, {"faults": {5: {key: NAN}}})
    with pytest.raises(NumericalError, match=f'{kind}.* from the env is nan.*remove "{kind}" from ignore_faults'):
        build_tiny_model(name, env, ignore_faults=(kind,)).learn(16)
