"""``device="auto"`` on a host with a mocked GPU."""

import inspect
from itertools import takewhile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_safe import SafePPO
from tests.helpers import (
    GOALS,
    IMAGE,
    ON_POLICY,
    VECTOR,
    build_tiny_model,
    create_tracer_envs,
    flatten_weights,
    get_sb3_class,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*run .* on the GPU")


class MovedToGpuError(Exception):
    pass


@pytest.fixture(autouse=True)
def _mock_gpu(monkeypatch):
    """SB3 finds a GPU, and moving a policy there raises."""
    original_to = th.nn.Module.to

    def move_module(module, device):
        if th.device(device).type == "cuda":
            raise MovedToGpuError
        return original_to(module, device)

    mock_torch = SimpleNamespace(**{**vars(th), "cuda": mock.Mock(), "backends": mock.Mock()})
    monkeypatch.setattr("stable_baselines3.common.utils.th", mock_torch)
    monkeypatch.setattr(th.nn.Module, "to", move_module)


class CustomPolicy(ActorCriticPolicy):
    pass


class CustomExtractor(FlattenExtractor):
    pass


class CustomActivation(th.nn.Tanh):
    pass


class PPOWithModule(SafePPO):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = th.nn.Linear(4, 1).to(self.device)


@pytest.mark.parametrize("name", ON_POLICY)
def test_small_policy_selects_the_cpu_with_sb3s_initial_weights(name, capsys):
    runs = []
    for settings in ({"cls": get_sb3_class(name)}, {"device": "auto"}):
        schedule = mock.Mock(return_value=1e-3)
        model = build_tiny_model(name, learning_rate=schedule, **settings)
        runs.append((flatten_weights(model), th.get_rng_state(), th.tensor(schedule.call_count)))
    assert all(map(th.equal, *runs)) and model.device.type == model.rollout_buffer.device.type == "cpu"
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and 'device="cuda"' in err
    assert th.equal(
        flatten_weights(model.learn(64)), flatten_weights(build_tiny_model(name, learning_rate=1e-3).learn(64))
    )


@pytest.mark.parametrize("name", ON_POLICY)
def test_load_selects_the_same_device(name, capsys):
    saved = build_tiny_model(name, verbose=1).learn(32)
    saved.save("model")
    cls = type(saved)
    capsys.readouterr()
    loaded = cls.load("model", create_tracer_envs(name))
    assert capsys.readouterr().out.count("takes the CPU") == 1 and th.equal(
        flatten_weights(loaded), flatten_weights(saved)
    )
    loaded.set_parameters("model")
    assert loaded.learn(32).device.type == "cpu"
    for settings in ({"fast": False}, {"env": create_tracer_envs(name, *[{}] * 33)}):
        with pytest.raises(MovedToGpuError):
            cls.load("model", **settings)


def test_model_that_was_trained_on_many_ranks_is_loaded_onto_the_gpu():
    model = build_tiny_model("PPO")
    model.distributed = True
    model.save("model")
    with pytest.raises(MovedToGpuError):
        SafePPO.load("model")
    assert SafePPO.load("model", distributed=False).device.type == "cpu"


def test_cpu_is_selected_for_dict_of_vectors_and_subclass_without_modules():
    class PPOWithoutModule(SafePPO):
        def dump_logs(self, *_):
            pass

    assert PPOWithoutModule("MlpPolicy", "CartPole-v1").device.type == "cpu"
    assert (
        build_tiny_model("PPO", create_tracer_envs("PPO", observation_space=GOALS), device="auto").device.type == "cpu"
    )


GPU_CASES = {
    "an explicit device": ("PPO", {"device": "cuda"}),
    "an explicit torch.device": ("A2C", {"device": th.device("cuda", 0)}),
    "fast=False": ("PPO", {"fast": False}),
    "off-policy": ("SAC", {}),
    "a CNN": ("PPO", {"space": IMAGE}),
    "a CNN in a dict": ("PPO", {"space": spaces.Dict(image=IMAGE, vector=VECTOR)}),
    "the user's policy": ("PPO", {"policy": CustomPolicy}),
    "the user's extractor": ("PPO", {"policy_kwargs": {"features_extractor_class": CustomExtractor}}),
    "the user's activation": ("PPO", {"policy_kwargs": {"activation_fn": CustomActivation}}),
    "a subclass's module": ("PPO", {"cls": PPOWithModule}),
    "an optimizer for GPUs": ("PPO", {"policy_kwargs": {"optimizer_kwargs": {"capturable": True}}}),
    "wide layers": ("PPO", {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [700, 700]}}}),
    "a wide LSTM": ("RecurrentPPO", {"policy_kwargs": {"lstm_hidden_size": 256}}),
    "a large batch": ("PPO", {"n_steps": 1024, "batch_size": 2048}),
    "a large rollout in one batch": ("A2C", {"n_steps": 1024}),
    "many products in a step": ("PPO", {"n_steps": 256, "batch_size": 512, "policy_kwargs": {"net_arch": [64, 64]}}),
    "many products in the actor's step": ("TRPO", {"n_steps": 8192, "policy_kwargs": {"net_arch": [64, 64]}}),
    "many envs": ("PPO", {"envs": 33}),
}


@pytest.mark.parametrize("case", GPU_CASES)
def test_other_configurations_select_the_gpu(case, capsys):
    name, settings = GPU_CASES[case][0], {"device": "auto", **GPU_CASES[case][1]}
    env = create_tracer_envs(name, *[{}] * settings.pop("envs", 2), observation_space=settings.pop("space", VECTOR))
    with pytest.raises(MovedToGpuError):
        build_tiny_model(name, env, **settings)
    assert "sb3_safe" not in "".join(capsys.readouterr())


def test_positional_device_argument_is_used():
    parameters = list(inspect.signature(SafePPO).parameters.values())[2:]
    before = takewhile(lambda each: each.name != "device", parameters)
    with pytest.raises(MovedToGpuError):
        SafePPO("MlpPolicy", "CartPole-v1", *(each.default for each in before), "cuda")


def test_nothing_is_printed_for_an_explicit_device_or_without_a_gpu(monkeypatch, capsys):
    build_tiny_model("PPO", device="cpu")
    monkeypatch.setattr("stable_baselines3.common.utils.th.cuda.is_available", lambda: False)
    assert build_tiny_model("PPO", device="auto").device.type == "cpu" and capsys.readouterr() == ("", "")
