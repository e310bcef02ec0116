"""The same script gives the same weights: bit for bit with fast=False, and to rounding with fast=True."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO, HerReplayBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_safe
from sb3_safe import SafePPO
from sb3_safe.algorithms.runtime import get_runtime
from tests.helpers import (
    ACTION_SPACES,
    ALL,
    GOALS,
    IMAGE,
    ON_POLICY,
    VECTOR,
    CallAt,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_sb3_class,
    run_python,
)


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 6)
        self.layers = th.nn.Sequential(th.nn.Linear(4, 6, bias=False), th.nn.BatchNorm1d(6), th.nn.Dropout(0.2))

    def forward(self, observations):
        return self.layers(observations)


class DoubledValuePolicy(ActorCriticPolicy):
    def evaluate_actions(self, obs, actions):
        values, log_prob, _ = super().evaluate_actions(obs, actions)
        return 2 * values, log_prob, None


class HalvedReturnBuffer(RolloutBuffer):
    def get(self, batch_size=None):
        for batch in super().get(batch_size):
            yield batch._replace(returns=batch.returns / 2)


MIXED = spaces.Dict(vector=VECTOR, image=IMAGE, choice=spaces.Discrete(3))
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}
CASES = {
    **{name: (name, {}, {}) for name in ALL},
    **{f"PPO {key}": ("PPO", {"action_space": space}, {"ent_coef": 0.01}) for key, space in ACTION_SPACES.items()},
    "MaskablePPO multi": ("MaskablePPO", {"action_space": ACTION_SPACES["multi-discrete"]}, {"ent_coef": 0.01}),
    "RecurrentPPO odd batch": ("RecurrentPPO", {}, {"batch_size": 13, "ent_coef": 0.01, "clip_range_vf": 0.1}),
    "PPO odd batch": ("PPO", {}, {"batch_size": 31}),
    "PPO long rollout": ("PPO", {}, {"n_steps": 48}),
    "PPO long discrete": ("PPO", {"action_space": ACTION_SPACES["multi-discrete"]}, {"n_steps": 48}),
    "PPO long gSDE": ("PPO", {}, {"n_steps": 48, "use_sde": True, "sde_sample_freq": 5}),
    "PPO dict": ("PPO", {"observation_space": MIXED}, {}),
    "PPO flat dict": ("PPO", {"observation_space": GOALS}, {"n_steps": 48}),
    "PPO discrete obs": ("PPO", {"observation_space": spaces.Discrete(5)}, {"n_steps": 48}),
    "PPO image": ("PPO", {"observation_space": IMAGE}, {"policy_kwargs": SMALL_CNN}),
    "PPO gSDE": ("PPO", {}, {"use_sde": True, "sde_sample_freq": 3, "policy_kwargs": {"squash_output": True}}),
    "PPO schedules": ("PPO", {}, {"learning_rate": lambda p: 1e-3 * p, "clip_range": lambda p: 0.01 * p}),
    "PPO target_kl": ("PPO", {}, {"target_kl": 1e-4, "learning_rate": 3e-3}),
    "PPO clip_range_vf": ("PPO", {}, {"clip_range_vf": 0.001, "normalize_advantage": False}),
    "PPO no value term": ("PPO", {}, {"vf_coef": 0.0, "max_grad_norm": 0.01}),
    "PPO custom policy": ("PPO", {}, {"policy": DoubledValuePolicy, "ent_coef": 0.01}),
    "PPO custom buffer": ("PPO", {}, {"rollout_buffer_class": HalvedReturnBuffer}),
    "PPO batch norm": ("PPO", {}, {"policy_kwargs": {"features_extractor_class": BatchNormExtractor}}),
    "PPO SGD": ("PPO", {}, {"policy_kwargs": {"optimizer_class": th.optim.SGD, "optimizer_kwargs": {"momentum": 0.9}}}),
    "PPO AdamW": (
        "PPO",
        {},
        {"policy_kwargs": {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"amsgrad": True}}},
    ),
    "PPO VecNormalize": ("PPO", {"wrap": lambda env: VecNormalize(VecFrameStack(env, 2))}, {}),
    "PPO stacked images": (
        "PPO",
        {"observation_space": IMAGE, "wrap": lambda env: VecFrameStack(env, 3)},
        {"policy_kwargs": SMALL_CNN},
    ),
    "A2C normalized": ("A2C", {}, {"normalize_advantage": True}),
    "TRPO subsampled": ("TRPO", {}, {"sub_sampling_factor": 2}),
    "SAC gSDE": ("SAC", {}, {"use_sde": True, "sde_sample_freq": 2, "train_freq": 4, "gradient_steps": 3}),
    "SAC n-step": ("SAC", {}, {"n_steps": 3, "gradient_steps": 3, "target_update_interval": 2}),
    "SAC fixed alpha": ("SAC", {}, {"ent_coef": 0.3, "action_noise": NormalActionNoise(np.zeros(2), np.ones(2))}),
    "SAC no entropy": ("SAC", {}, {"ent_coef": 0.0, "learning_rate": lambda p: 1e-3 * p}),
    "SAC HER": ("SAC", {"observation_space": GOALS}, {"replay_buffer_class": HerReplayBuffer, "learning_starts": 30}),
    "SAC image": (
        "SAC",
        {"observation_space": IMAGE},
        {"policy_kwargs": {**SMALL_CNN, "share_features_extractor": True}},
    ),
    "SAC batch norm": (
        "SAC",
        {},
        {
            "policy_kwargs": {
                "features_extractor_class": BatchNormExtractor,
                "n_critics": 3,
                "optimizer_kwargs": {"eps": 1e-5},
            }
        },
    ),
    "SAC VecNormalize": ("SAC", {"wrap": VecNormalize}, {}),
}


def train_model(name, env_settings, settings, **overrides):
    env_settings = dict(env_settings)
    env = env_settings.pop("wrap", lambda env: env)(create_tracer_envs(name, **env_settings))
    model = build_tiny_model(name, env, **copy.deepcopy(settings), **overrides)
    start = flatten_weights(model)
    model.learn(96 if name in ON_POLICY else 64)
    assert not th.equal(start, flatten_weights(model))
    return flatten_weights(model), (th.rand(1).item(), np.random.rand())


@pytest.mark.parametrize("case", CASES)
def test_weights_and_random_streams_are_sb3s(case):
    expected, streams = train_model(*CASES[case], cls=get_sb3_class(CASES[case][0]))
    exact, exact_streams = train_model(*CASES[case], fast=False)
    assert th.equal(exact, expected) and exact_streams == streams
    fast, fast_streams = train_model(*CASES[case])
    # Conjugate gradients amplify rounding.
    assert th.allclose(fast, expected, rtol=1e-4, atol=2e-2 if "TRPO" in case else 2e-5) and fast_streams == streams


@pytest.mark.parametrize("name", ALL)
def test_signature_is_sb3s_and_then_our_arguments(name):
    expected, actual = (
        list(inspect.signature(cls).parameters.values()) for cls in (get_sb3_class(name), type(build_tiny_model(name)))
    )
    extra = {"PPO": {"kl_coef", "distributed", "rank_timeout"}, "SAC": {"kl_coef"}}.get(name, set())
    assert actual[: len(expected)] == expected
    assert {each.name for each in actual[len(expected) :]} == {"on_fault", "ignore_faults", "fast", *extra}


@pytest.fixture
def disable_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def test_old_rollout_is_freed_without_garbage_collection(disable_garbage_collection):
    model, memory = build_tiny_model("PPO", create_tracer_envs("PPO", observation_space=IMAGE)), []
    for _ in range(3):
        model.learn(32, CallAt(1, lambda _: memory.append(weakref.ref(model.rollout_buffer.observations))))
    assert [each() for each in memory[:2]] == [None, None]


@pytest.mark.parametrize(
    "extractor", [{}, {"features_extractor_class": BatchNormExtractor}], ids=["captured", "eager node"]
)
@pytest.mark.parametrize("name", ALL)
def test_dropped_model_is_freed_without_garbage_collection(name, extractor, disable_garbage_collection):
    # The first optimizer in a process imports modules, and a traceback from that holds its callers.
    build_tiny_model(name).learn(10)
    model = build_tiny_model(name, policy_kwargs=extractor).learn(192 if name in ON_POLICY else 48)
    model.predict(np.zeros(4))
    buffer = model.rollout_buffer if name in ON_POLICY else model.replay_buffer
    parts = list(map(weakref.ref, (model, model.policy, model.env, buffer, get_runtime(model))))
    del model, buffer
    assert [each() for each in parts] == [None] * len(parts)


@pytest.mark.parametrize("name", ALL)
def test_model_gains_one_private_attribute_and_no_private_method(name):
    safe_model, sb3_model = build_tiny_model(name).learn(32), build_tiny_model(name, cls=get_sb3_class(name)).learn(32)
    assert [key for key in set(dir(safe_model)) - set(dir(sb3_model)) if key[0] == "_" != key[1]] == ["_sb3_safe"]


def test_remaining_progress_stops_at_zero():
    assert (
        build_tiny_model("PPO", learning_rate=lambda p: p * 1e-3).learn(40).policy.optimizer.param_groups[0]["lr"] == 0
    )


@pytest.mark.parametrize("name", ["PPO", "A2C", "SAC"])
def test_callbacks_receive_sb3s_locals(name):
    def record_locals(cls):
        snapshots = []
        build_tiny_model(name, cls=cls).learn(
            64, lambda names, _: snapshots.append({k: copy.copy(v) for k, v in names.items() if k != "self"}) or True
        )
        return snapshots

    for expected, actual in zip(record_locals(get_sb3_class(name)), record_locals(None), strict=True):
        assert expected.keys() == actual.keys()
        for key in {
            "actions",
            "clipped_actions",
            "values",
            "log_probs",
            "obs_tensor",
            "new_obs",
            "n_steps",
        } & expected.keys():
            assert type(actual[key]) is type(expected[key]) and np.shape(actual[key]) == np.shape(expected[key])
            th.testing.assert_close(th.as_tensor(actual[key]), th.as_tensor(expected[key]), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["PPO", "SAC", "MaskablePPO"])
def test_learn_reverts_all_patches_and_global_settings(name):
    env, eval_env = VecNormalize(create_tracer_envs(name)), VecNormalize(create_tracer_envs(name))
    model, callback = build_tiny_model(name, env), EvalCallback(eval_env, eval_freq=999)
    owners = [env, env.venv, eval_env.venv, *env.envs, *model.policy.modules(), callback]
    th.set_num_threads(2)
    try:
        model.learn(96, callback)
        assert th.get_num_threads() == 2
    finally:
        th.set_num_threads(1)
    assert not [
        key for owner in [*owners, model.logger] for key in vars(owner) if callable(getattr(type(owner), key, None))
    ]
    assert type(env.venv.buf_infos) is list and th.distributions.Distribution._validate_args


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda policy: pickle.loads(pickle.dumps(policy))])
def test_policy_copied_during_learn_is_independent(clone):
    copies = []
    model = build_tiny_model("PPO").learn(96, CallAt(30, lambda model: copies.append(clone(model.policy))))
    th.nn.init.constant_(copies[0].action_net.bias, 100)
    with th.no_grad():
        assert copies[0](th.zeros(2, 4))[0].min() > 50 > model.policy(th.zeros(2, 4))[0].max()
    assert copies[0].predict(np.zeros(4))[0].tolist() == [2, 2]


def test_variant_of_ppo_keeps_its_own_methods_as_a_second_parent():
    class CountingPPO(PPO):
        def collect_rollouts(self, *args, **kwargs):
            self.rollout_count = getattr(self, "rollout_count", 0) + 1
            return super().collect_rollouts(*args, **kwargs)

    assert build_tiny_model("PPO", cls=type("Both", (SafePPO, CountingPPO), {})).learn(64).rollout_count == 2


@pytest.mark.parametrize("name", ALL)
def test_zips_load_in_both_libraries(name):
    safe_model = build_tiny_model(name, on_fault="raise", ignore_faults=["spike"]).learn(32)
    safe_model.save("safe_model")
    sb3_model = get_sb3_class(name).load("safe_model", create_tracer_envs(name))
    assert th.equal(flatten_weights(sb3_model), flatten_weights(safe_model))
    sb3_model.learn(16).save("sb3_model")
    reloaded = type(safe_model).load("sb3_model", create_tracer_envs(name), fast=False)
    assert th.equal(flatten_weights(reloaded), flatten_weights(sb3_model))
    assert (reloaded.learn(16).on_fault, reloaded.ignore_faults, reloaded.fast) == ("raise", ("spike",), False)


def test_zips_load_and_predict_in_a_python_without_the_package():
    for name in ALL:
        build_tiny_model(name, **({"kl_coef": 0.1} if name in ("PPO", "SAC") else {})).learn(32).save(name)
    script = f"""
import sys
sys.modules["sb3_safe"] = None
import stable_baselines3, sb3_contrib, warnings
warnings.simplefilter("error")
for name in {ALL}:
    model = (getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)).load(name, device="cpu")
    model.predict(model.observation_space.sample())
    groups = [group for state in model.get_parameters().values() for group in state.get("param_groups", [])]
    print(name, model.num_timesteps, any(group.get("fused") for group in groups))
"""
    assert run_python("-c", script).splitlines() == [f"{name} 32 False" for name in ALL]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_subclass_may_call_sb3s_constructor_directly(name):
    class DirectSubclass(getattr(sb3_safe, name)):
        def __init__(self, *args, **kwargs):
            get_sb3_class(name).__init__(self, *args, **kwargs)

    assert th.equal(
        flatten_weights(build_tiny_model(name, cls=DirectSubclass).learn(64)),
        flatten_weights(build_tiny_model(name).learn(64)),
    )


def test_explicit_super_that_no_longer_skips_sb3s_method_warns():
    with pytest.warns(UserWarning, match=r"calls super\(SafePPO, self\)._setup_model.*OnPolicyAlgorithm._setup_model"):

        class SkippingPPO(SafePPO):
            def _setup_model(self):
                super(SafePPO, self)._setup_model()

    with warnings.catch_warnings():
        warnings.simplefilter("error")

        class HarmlessPPO(SafePPO):
            def _setup_model(self):
                super(HarmlessPPO, self)._setup_model()  # noqa: UP008
                super(SafePPO, self).dump_logs()

        # The source of this class is not available.
        exec("class UserPPO(PPO):\n    def train(self):\n        super(PPO, self).train()", {"PPO": SafePPO})
