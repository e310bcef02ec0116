"""The exported policy gives the actions that ``predict`` gives under the real wrappers. Unexpected warnings fail."""

import io
import json
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_safe import NumericalError, SafePPO
from sb3_safe.export.clip_tracing import find_clip_limit
from tests.helpers import (
    ACTION_SPACES,
    IMAGE,
    NAN,
    VECTOR,
    CallAt,
    Tracer,
    TransformWrapper,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
)

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASYMMETRIC = spaces.Box(np.float32([0, -3]), np.float32([0.1, 5]))
# "action" is the name of the output, and "linear" that of a node.
MIXED = spaces.Dict(action=VECTOR, linear=spaces.Discrete(3), image=IMAGE)


class NormalizedExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 6)
        self.layers = th.nn.Sequential(th.nn.Linear(4, 6), th.nn.BatchNorm1d(6), th.nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations).sin()


# For each algorithm: the arguments of the env, of VecNormalize and of the model.
CASES = {
    "PPO": ({"action_space": ASYMMETRIC, "observation_space": MIXED}, {"norm_obs_keys": ["action"]}, {}),
    "A2C": ({"action_space": ACTION_SPACES["multi-binary"]}, {"clip_obs": np.inf}, {}),
    "TRPO": ({}, {}, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "MaskablePPO": ({"action_space": ACTION_SPACES["multi-discrete"]}, {}, {}),
    "RecurrentPPO": ({}, {}, {"policy_kwargs": {"n_lstm_layers": 2}}),
    "SAC": ({"action_space": ASYMMETRIC}, {"clip_obs": 0.5, "epsilon": 0.1}, {}),
    "TD3": ({}, {}, {"policy_kwargs": {"features_extractor_class": NormalizedExtractor}}),
    "DDPG": ({"action_space": spaces.Box(-1, 3, (2, 2), np.float64)}, {"norm_obs": False}, {}),
    "TQC": ({}, {}, {"use_sde": True}),
    "CrossQ": ({}, {}, {}),
    "DQN": ({}, {}, {}),
    "QRDQN": ({}, {}, {}),
}


def randomize_weights(model):
    """A briefly trained policy has nearly constant outputs, which would hide an error."""
    generator = th.Generator().manual_seed(0)
    for parameter in model.policy.parameters():
        parameter.data = th.randn(parameter.shape, generator=generator) / parameter[0].numel() ** 0.5


@pytest.mark.parametrize("name", CASES)
def test_export_matches_predict_on_real_episodes(name):
    env_arguments, normalizer_arguments, model_arguments = CASES[name]
    model = build_tiny_model(
        name, VecNormalize(create_tracer_envs(name, **env_arguments), **normalizer_arguments), **model_arguments
    )
    randomize_weights(model.learn(32))
    model.export("policy")
    session = onnxruntime.InferenceSession("policy.onnx")
    env = model.normalized(create_tracer_envs(name, {}, {}, {}, **env_arguments))
    observations, state, starts, actions = env.reset(), None, np.ones(3, bool), []
    exported_state = np.zeros((2, 2, 3, 4), np.float32)
    for _ in range(30):
        raw, arguments = env.get_original_obs(), {}
        inputs = raw if isinstance(raw, dict) else {"observation": raw}
        inputs = {"observation.action" if key == "action" else key: value for key, value in inputs.items()}
        if name == "MaskablePPO":
            inputs["action_masks"] = arguments["action_masks"] = np.stack(env.env_method("action_masks"))
        if name == "RecurrentPPO":
            inputs |= {"hidden_state": exported_state[0], "cell_state": exported_state[1], "episode_start": starts}
        expected, state = model.predict(observations, state, starts, deterministic=True, **arguments)
        actual, *exported_state = session.run(None, inputs)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        assert actual.dtype == expected.dtype
        observations, _, starts, _ = env.step(expected)
        actions += list(actual)
    assert len(np.unique(actions, axis=0)) > 1


def test_export_in_a_callback_does_not_change_training():
    def train_model(callback):
        return build_tiny_model("PPO", VecNormalize(create_tracer_envs("PPO")), use_sde=True).learn(96, callback)

    file, validates_arguments = io.BytesIO(), th.distributions.Distribution._validate_args
    assert th.equal(
        flatten_weights(train_model(CallAt(20, lambda model: model.export(file)))), flatten_weights(train_model(None))
    )
    assert th.distributions.Distribution._validate_args == validates_arguments
    assert onnxruntime.InferenceSession(file.getvalue()).get_inputs()[0].shape == ["batch", 4]


def test_frames_stacked_after_normalization_need_the_padding_in_the_metadata():
    model = build_tiny_model("PPO", VecFrameStack(VecNormalize(create_tracer_envs("PPO")), 3)).learn(32)
    randomize_weights(model)
    with pytest.warns(UserWarning, match="does not include VecFrameStack.*frame_padding"):
        model.export("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    padding = json.loads(session.get_modelmeta().custom_metadata_map["frame_padding"])["observation"]
    env = VecFrameStack(model.normalized(Tracer()), 3)
    expected = model.predict(env.reset(), deterministic=True)[0]
    stacked = np.concatenate([padding, padding, env.get_original_obs()[0]])
    np.testing.assert_allclose(session.run(None, {"observation": stacked[None]})[0], expected, atol=1e-4)


def test_normalize_observation_is_included_at_full_precision():
    def create_env():
        return gym.wrappers.TransformObservation(Tracer(), lambda x: np.float32(x + 1e5), spaces.Box(0, 1e6, (4,)))

    env = gym.wrappers.NormalizeObservation(create_env())
    model = build_tiny_model("PPO", env)
    env.obs_rms.mean, env.obs_rms.var, env.obs_rms.count = np.full(4, 1e5 + 0.003), np.full(4, 1e-2), 100
    randomize_weights(model)
    model.export("policy.onnx")
    evaluation_env = model.normalized(create_env())
    expected = model.predict(evaluation_env.reset(), deterministic=True)[0]
    inputs = {"observation": evaluation_env.get_original_obs()}
    np.testing.assert_allclose(onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0], expected, atol=1e-4)


def create_transformed_env(transform):
    return gym.wrappers.TransformObservation(gym.wrappers.NormalizeObservation(Tracer()), transform, None)


def test_clip_around_normalize_observation_is_included_if_the_model_has_its_env():
    def create_env():
        return create_transformed_env(lambda observation: np.clip(observation, -0.5, 0.5))

    model = build_tiny_model("PPO", create_env()).learn(32)
    randomize_weights(model)
    model.save("model")
    with pytest.raises(ValueError, match=r"np\.clip.*load\(path, env\)"):
        SafePPO.load("model").export("policy.onnx")
    SafePPO.load("model", create_env()).export("policy.onnx")
    env = model.normalized(create_env())
    env.seed(0)
    clipped, raw = env.reset(), Tracer().reset(seed=0)[0]
    assert np.abs(clipped).max() == 0.5
    [actions] = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": raw[None]})
    np.testing.assert_allclose(actions, model.predict(clipped, deterministic=True)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ([lambda values: values.clip(-5, 5)] * 2, 5),
        ([lambda values: np.clip(values, a_max=np.float32(3), a_min=-3)], 3),
        ([lambda values: values.clip(-5, 5), lambda values: values.clip(-4, 4)], None),
        ([lambda values: np.clip(values, 0, 5)], None),
        ([lambda values: np.clip(values, -np.ones(4), np.ones(4))], None),
        ([lambda values: np.clip(values, -5, 5) / 5], None),
        ([lambda values: np.clip(np.abs(values), -5, 5)], None),
        ([lambda values: np.clip(values, -5, 5) if values[0] > 0 else values], None),
    ],
)
def test_only_a_symmetric_clip_in_all_envs_is_recognized(transforms, expected):
    assert find_clip_limit(DummyVecEnv([partial(create_transformed_env, each) for each in transforms])) == expected


def test_clip_is_recognized_in_workers():
    create_env = partial(create_transformed_env, lambda values: np.clip(values, -10, 10))
    with closing(SubprocVecEnv([create_env] * 2, "fork")) as env:
        assert find_clip_limit(env) == 10


def test_user_defined_vec_env_wrapper_is_left_to_the_caller():
    with pytest.warns(UserWarning, match="does not include TransformWrapper"):
        build_tiny_model("PPO", VecNormalize(TransformWrapper(create_tracer_envs("PPO")))).export("policy.onnx")


class BranchingExtractor(FlattenExtractor):
    def forward(self, observations):
        return observations / 2 if observations.max() > 1e6 else observations


class NegatingPPO(SafePPO):
    def predict(self, *args, **kwargs):
        actions, state = super().predict(*args, **kwargs)
        return 1 - actions, state


class VecNormalizeSubclass(VecNormalize):
    pass


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (
            lambda: build_tiny_model("PPO", TransformWrapper(VecNormalize(create_tracer_envs("PPO")))),
            "TransformWrapper lies between VecNormalize and",
        ),
        (
            lambda: build_tiny_model("PPO", create_transformed_env(np.tanh)),
            "TransformObservation lies between NormalizeObservation and",
        ),
        (lambda: build_tiny_model("PPO", VecNormalizeSubclass(create_tracer_envs("PPO"))), "subclass of VecNormalize"),
        (
            lambda: build_tiny_model("PPO", policy_kwargs={"features_extractor_class": BranchingExtractor}),
            "data-dependent",
        ),
        (lambda: build_tiny_model("PPO", cls=NegatingPPO), "does not match predict: 6 of 6 values of action"),
    ],
)
def test_refusal_names_the_cause_and_keeps_the_earlier_file(create_model, message):
    Path("policy.onnx").write_text("earlier")
    with pytest.raises(ValueError, match=message):
        create_model().export("policy.onnx")
    assert Path("policy.onnx").read_text() == "earlier"


def test_invalid_weights_a_zip_path_and_a_missing_extra_are_refused(monkeypatch):
    model = build_tiny_model("PPO")
    with pytest.raises(ValueError, match=r"suffix \.onnx"):
        model.export("model.zip")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"needs onnxruntime.*pip install"):
        model.export("policy.onnx")
    model.policy.action_net.bias.data[0] = NAN
    with pytest.raises(NumericalError, match="action_net"):
        model.export("policy.onnx")
    assert not list(Path().iterdir())
