"""Training on a real CUDA device, against plain SB3 on the same device."""

import gc
import warnings

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_safe import FaultWarning
from sb3_safe.core.trees import find_instances
from sb3_safe.engine.backends import cuda_graph
from sb3_safe.engine.transfers import prepare_download
from sb3_safe.rollout.policy_runner import _finish_download
from sb3_safe.speedups import batches
from tests.differential.harness import assert_same_results, get_timestep_count
from tests.helpers import (
    ACTION_SPACES,
    ALL,
    GOALS,
    IMAGE,
    NAN,
    VECTOR,
    CallAt,
    build_tiny_model,
    count_launches,
    create_tracer_envs,
    flatten_weights,
    is_finite,
)

pytestmark = [
    pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore:.*run .* on the GPU"),
]


@pytest.fixture(autouse=True)
def _disable_tf32():
    """cuDNN's default rounds too coarsely for a comparison."""
    with th.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.linear = th.nn.Linear(4, 4)

    def forward(self, observations):
        return self.linear(observations).tanh() * observations.abs().max().item()


CASES = [
    *((name, {}, {}) for name in ALL),
    *(("PPO", {"action_space": space}, {}) for key, space in ACTION_SPACES.items() if key != "box"),
    *((name, {"observation_space": IMAGE}, {"learning_rate": 1e-4}) for name in ("PPO", "RecurrentPPO", "DQN", "SAC")),
    *((name, {"observation_space": GOALS}, {}) for name in ("PPO", "A2C", "TD3")),
    *((name, {"observation_space": spaces.Discrete(5)}, {}) for name in ("PPO", "DQN")),
    *((name, {}, {"use_sde": True}) for name in ("PPO", "SAC")),
    *((name, {}, {"policy_kwargs": {"features_extractor_class": Extractor}}) for name in ("PPO", "A2C", "SAC", "DQN")),
    ("PPO", {}, {"policy_kwargs": {"activation_fn": th.nn.Dropout}}),
    ("PPO", {}, {"policy_kwargs": {"optimizer_class": th.optim.Adamax}}),
]


@pytest.mark.parametrize(("name", "spaces", "settings"), CASES)
def test_cuda_graphs_give_sb3s_weights_and_random_stream(name, spaces, settings):
    def run_script(side):
        side.build(name, create_tracer_envs(name, **spaces), device="cuda", **settings).learn(get_timestep_count(name))
        side.seen.append(th.rand(1, device="cuda").item())

    assert_same_results(run_script, tolerance=0.1 if name in ("TRPO", "CrossQ") else 2e-3)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_invalid_step_in_cuda_graph_is_skipped(name):
    model = build_tiny_model(name, device="cuda").learn(128)
    layer = model.policy.value_net if name == "PPO" else model.critic.qf0[0]
    launch_count, expected = count_launches(model, "update"), layer.weight.clone()

    def corrupt_targets(model):
        (model.rollout_buffer.returns if name == "PPO" else model.replay_buffer.rewards).fill(1e30)

    with pytest.warns(FaultWarning, match="loss"):
        model.learn(2, CallAt("rollout_end", corrupt_targets), reset_num_timesteps=False)
    assert count_launches(model, "update") > launch_count and th.equal(layer.weight, expected) and is_finite(model)


@pytest.mark.parametrize("space", [VECTOR, GOALS, IMAGE])
def test_callbacks_get_sb3s_tensors_on_the_device(space):
    def run_script(side):
        def record_locals(variables, _):
            tensors = find_instances([variables[name] for name in ("obs_tensor", "values", "log_probs")], th.Tensor)
            side.seen += [(each.is_cuda, each.dim(), each.itemsize, each.double().mean().item()) for each in tensors]
            variables["values"] += 0.1
            return True

        side.build("PPO", create_tracer_envs("PPO", observation_space=space), device="cuda", learning_rate=1e-4).learn(
            96, record_locals
        )

    assert_same_results(run_script, tolerance=2e-3)


def test_nan_weights_are_rolled_back_without_a_device_assertion():
    model = build_tiny_model("PPO", create_tracer_envs("PPO", action_space=ACTION_SPACES["discrete"]), device="cuda")
    with pytest.warns(FaultWarning, match="rolled back"):
        model.learn(128, CallAt(40, lambda model: model.policy.action_net.weight.data.fill_(NAN)))
    assert is_finite(model)


def test_failed_capture_leaves_the_device_usable(monkeypatch, capsys):
    lower = cuda_graph.lower_to_torch

    def lower_with_synchronization(node, args, kwargs, results):
        kernels = lower(node, args, kwargs, results)
        return [*kernels, lambda: results[0].sum().item()] if node.name == "addmm" else kernels

    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        patch.setattr(cuda_graph, "lower_to_torch", lower_with_synchronization)
        failed = build_tiny_model("SAC", device="cuda", verbose=1).learn(48, log_interval=None)
    assert not count_launches(failed, "update") and "the update runs eagerly" in capsys.readouterr().out
    gc.collect()
    th.cuda.empty_cache()
    captured = build_tiny_model("SAC", device="cuda").learn(48)
    assert count_launches(captured, "update") and th.allclose(
        flatten_weights(failed), flatten_weights(captured), atol=1e-5
    )


def test_change_of_matmul_precision_drops_the_graphs():
    model = build_tiny_model("SAC", device="cuda").learn(48)
    launch_count = count_launches(model, "update")
    th.set_float32_matmul_precision("high")
    try:
        model.learn(2, reset_num_timesteps=False)
    finally:
        th.set_float32_matmul_precision("highest")
    assert launch_count and not count_launches(model, "update")


def test_rollout_that_does_not_fit_on_the_device_gives_the_same_weights(monkeypatch):
    expected = flatten_weights(build_tiny_model("PPO", device="cuda").learn(128))
    monkeypatch.setattr(batches, "_DEVICE_GATHER_BYTES", 0)
    monkeypatch.setattr(batches, "_MAX_MEMORY_SHARE", 0)
    assert th.equal(flatten_weights(build_tiny_model("PPO", device="cuda").learn(128)), expected)


def test_download_keeps_shapes_dtypes_and_values():
    shared = th.randn(12, device="cuda")
    mixed = [shared > 0, shared.view(3, 4).T, shared.argmax(), shared.double()[::2]]
    for tensors in (mixed, [shared[4:].view(2, 4), shared[1]]):
        for array, tensor in zip(_finish_download(prepare_download(*tensors)), tensors, strict=True):
            th.testing.assert_close(th.tensor(array), tensor.cpu(), rtol=0, atol=0)
