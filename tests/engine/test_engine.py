"""Captured graphs are used, never stale, and guarded."""

import functools
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_safe import FaultWarning, NumericalError, SafeTD3, ZeroAdvantageMaskCallback
from sb3_safe.engine.capture import CapturedGraph
from tests.helpers import (
    ACTION_SPACES,
    ALL,
    NAN,
    CallAt,
    build_tiny_model,
    count_launches,
    create_tracer_envs,
    flatten_weights,
    get_sb3_class,
    is_finite,
)

OFFSET = [0.0]


class Scaled(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.scale, self.calls, self.seen = 1.0, 0, []

    def forward(self, observations):
        return th.cat([part * self.scale for part in observations.split(2, dim=1)], dim=1)


def create_extractor_kwargs(forward):
    return {"features_extractor_class": type("Extractor", (Scaled,), {"forward": forward})}


def count_calls(self, observations):
    self.calls += 1
    return observations * (1 + self.calls % 2)


def append_to_list(self, observations):
    self.seen.append(1)
    return observations * (1 + len(self.seen) % 2)


def read_global(self, observations):
    return observations + OFFSET[0]


def draw_from_numpy(self, observations):
    return observations + np.random.rand()


def branch_on_value(self, observations):
    return observations if observations[0, 3] > 0 else -observations


def train_with_and_without_graphs(name, callback=lambda: None, steps=192, **settings):
    exact, fast = (build_tiny_model(name, fast=fast, **settings).learn(steps, callback()) for fast in (False, True))
    # Batch statistics amplify rounding.
    assert th.allclose(flatten_weights(fast), flatten_weights(exact), atol=1e-4 if name == "CrossQ" else 1e-5)
    return fast


@pytest.mark.parametrize(
    ("name", "settings", "parts"),
    [
        ("PPO", {}, ["acting", "update"]),
        ("PPO", {"n_steps": 48, "kl_coef": 0.1, "target_kl": 1.0}, ["acting", "update"]),
        ("PPO", {"policy_kwargs": {"features_extractor_class": Scaled}}, ["acting", "update"]),
        ("MaskablePPO", {}, ["acting", "update"]),
        ("SAC", {"kl_coef": 0.1}, ["predict", "update"]),
        ("SAC", {"use_sde": True}, ["predict", "update"]),
        ("A2C", {"n_steps": 3}, ["acting", "update"]),
        ("RecurrentPPO", {"n_steps": 8, "n_epochs": 3}, ["acting", "update"]),
        ("CrossQ", {"steps": 96, "policy_kwargs": {"optimizer_kwargs": {"eps": 1.0}}}, ["predict", "update"]),
        ("PPO", {"policy_kwargs": {"optimizer_class": th.optim.RMSprop}}, ["acting", "update"]),
        *((name, {"gradient_steps": 3}, ["predict", "update"]) for name in ("TD3", "DDPG", "TQC")),
        *((name, {"max_grad_norm": 0.01, "n_steps": 2}, ["predict", "update"]) for name in ("DQN", "QRDQN")),
    ],
)
def test_acting_and_update_are_captured(name, settings, parts):
    model = train_with_and_without_graphs(name, **settings)
    assert all(count_launches(model, part) >= 20 for part in parts)


def get_first_layer(model):
    return next(module for module in model.policy.modules() if isinstance(module, th.nn.Linear))


def get_optimizer(model):
    return getattr(model, "actor", model.policy).optimizer


def replace_activation(model):
    (getattr(model.policy, "mlp_extractor", None) or model.actor).get_submodule(
        "policy_net" if hasattr(model, "clip_range") else "latent_pi" if hasattr(model, "ent_coef_optimizer") else "mu"
    )[1] = th.nn.ELU()


def scale_extractors(model):
    for module in model.policy.modules():
        if isinstance(module, Scaled):
            module.scale = 3.0


CHANGES = {
    "coefficients": lambda model: vars(model).update(ent_coef=0.5, gamma=0.5, tau=0.5, kl_coef=0.3, max_grad_norm=0.01),
    "freeze": lambda model: get_first_layer(model).requires_grad_(False),
    "new memory": lambda model: model.policy.load_from_vector(model.policy.parameters_to_vector() * 0.5),
    "new parameter": lambda model: setattr(get_first_layer(model), "bias", th.nn.Parameter(th.ones(8))),
    "set_parameters": lambda model: model.set_parameters("other"),
    "optimizer state": lambda model: get_optimizer(model).state.clear(),
    "optimizer setting": lambda model: get_optimizer(model).param_groups[0].update(betas=(0.1, 0.5)),
    "optimizer hook": lambda model: get_optimizer(model).register_step_post_hook(
        lambda *_: get_first_layer(model).bias.data.mul_(0.9)
    ),
    "module hook": lambda model: get_first_layer(model).register_forward_hook(lambda _, __, output: output * 2),
    "gradient hook": lambda model: get_first_layer(model).weight.register_hook(lambda gradient: -gradient),
    "activation": replace_activation,
    "attribute": scale_extractors,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3"])
def test_change_during_learn_takes_effect(name, change):
    settings = {"policy_kwargs": {"features_extractor_class": Scaled}}
    if change == "set_parameters":
        build_tiny_model(name, seed=1, **settings).learn(32).save("other")

    def apply(model):
        assert not model.fast or count_launches(model, "update")
        CHANGES[change](model)

    change_step = 20 if name == "SAC" else 40
    train_with_and_without_graphs(name, lambda: CallAt(change_step, apply), 2 * change_step + 48, **settings)


@pytest.mark.parametrize("name", ["PPO", "SAC", "TRPO"])
def test_change_between_learn_calls_takes_effect(name):
    def run(fast):
        model = build_tiny_model(name, fast=fast, learning_rate=lambda progress: 1e-3 * progress).learn(96)
        get_first_layer(model).bias.data = get_first_layer(model).bias.data + 1
        return flatten_weights(model.learn(96))

    assert th.allclose(run(True), run(False), atol=5e-2 if name == "TRPO" else 1e-5)


@pytest.mark.parametrize("forward", [count_calls, append_to_list, read_global, draw_from_numpy, branch_on_value])
def test_user_defined_extractor_is_an_eager_node(forward, capsys):
    def create_callback():
        OFFSET[0] = 0.0
        return CallAt(60, lambda _: OFFSET.__setitem__(0, 1.0))

    model = train_with_and_without_graphs(
        "PPO", create_callback, policy_kwargs=create_extractor_kwargs(forward), verbose=1
    )
    assert count_launches(model, "update") >= 20 and "with calls of Extractor (" in capsys.readouterr().out


def test_masks_and_short_last_minibatch_cause_no_recapture(monkeypatch):
    recorded, record = [], CapturedGraph.capture_call

    def count_capture(graph, *args):
        recorded.extend([1] * bool(graph.plan.dependencies.optimizers))
        return record(graph, *args)

    monkeypatch.setattr(CapturedGraph, "capture_call", count_capture)
    model = build_tiny_model("PPO", n_steps=50, n_epochs=10).learn(1000, ZeroAdvantageMaskCallback(rtol=0.2))
    assert len(recorded) == 1
    model.learn(1000)
    assert len(recorded) == 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("SAC", "DDPG", "DQN", "QRDQN")),
        ("TD3", {"policy_delay": 3}),
        ("TQC", {"use_sde": True}),
    ],
)
def test_captured_update_logs_sb3s_values(name, settings):
    stock, ours = (
        build_tiny_model(name, cls=cls, gradient_steps=4, **settings).learn(70) for cls in (get_sb3_class(name), None)
    )
    expected = {key: value for key, value in stock.logger.name_to_value.items() if key.startswith("train/")}
    assert count_launches(ours, "update") and len(expected) > 2
    assert {key: ours.logger.name_to_value[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_forward_hook_in_update_can_log_its_output():
    def run(cls):
        model, seen = build_tiny_model("DQN", cls=cls), []

        def log_output(_, __, output):
            model.logger.record("own/q", output.sum().item())
            seen.append(model.logger.name_to_value["own/q"])

        model.q_net_target.register_forward_hook(log_output)
        model.learn(48)
        return seen

    assert run(None) == pytest.approx(run(get_sb3_class("DQN")), abs=1e-4)


def test_replaced_ent_coef_tensor_takes_effect():
    def create_callback():
        return [
            CallAt(at, lambda model, at=at: setattr(model, "ent_coef_tensor", th.tensor(at / 9))) for at in (30, 50, 51)
        ]

    assert count_launches(train_with_and_without_graphs("TQC", create_callback, ent_coef=0.1), "update")


@pytest.mark.parametrize("how", ["override", "second parent", "decorator"])
def test_user_defined_train_runs_on_every_update(how, monkeypatch):
    calls, original, cls = [], TD3.train, SafeTD3

    def train(*args, **kwargs):
        calls.append(original(*args, **kwargs))

    if how == "decorator":
        monkeypatch.setattr(TD3, "train", functools.wraps(original)(train))
    elif how == "override":
        cls = type("Own", (SafeTD3,), {"train": train})
    else:
        cls = type("Both", (SafeTD3, type("Own", (TD3,), {"train": train})), {})
    assert build_tiny_model("TD3", cls=cls).learn(88)._n_updates == len(calls) == 40


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_callbacks_can_read_gradients_and_distribution(name):
    def run(fast):
        model = build_tiny_model(name, fast=fast).learn(128)
        return get_first_layer(model).weight.grad, getattr(model, "actor", model.policy).action_dist.distribution.mean

    th.testing.assert_close(run(True), run(False), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("on_fault", ["recover", "raise"])
@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3"])
def test_invalid_step_in_graph_is_skipped_and_reported(name, on_fault):
    model = build_tiny_model(name, on_fault=on_fault).learn(128)
    layer = model.policy.value_net if name == "PPO" else model.critic.qf0[0]
    state = (model.policy if name == "PPO" else model.critic).optimizer.state[layer.weight]
    count, before = (
        count_launches(model, "update"),
        [layer.weight.clone(), state["step"].clone(), state["exp_avg"].clone()],
    )

    def corrupt_targets(model):
        (model.rollout_buffer.returns if name == "PPO" else model.replay_buffer.rewards).fill(1e30)

    with (
        pytest.warns(FaultWarning, match="loss")
        if on_fault == "recover"
        else pytest.raises(NumericalError, match="loss")
    ):
        model.learn(2, CallAt("rollout_end", corrupt_targets), reset_num_timesteps=False)
    assert count_launches(model, "update") > count and is_finite(model)
    assert all(map(th.equal, before, [layer.weight, state["step"], state["exp_avg"]]))


def test_env_faults_give_the_same_weights_with_and_without_graphs():
    def run(fast):
        env = create_tracer_envs("PPO", {}, {"faults": lambda step: {} if step % 17 else {"obs": NAN}})
        with pytest.warns(FaultWarning):
            return flatten_weights(build_tiny_model("PPO", env, n_steps=48, fast=fast).learn(288))

    assert th.allclose(run(True), run(False), atol=1e-5)


@pytest.mark.parametrize("name", ALL)
def test_predict_matches_sb3(name):
    def run(cls):
        model, observations = build_tiny_model(name, cls=cls), np.random.default_rng(0).normal(size=(14, 3, 4))
        inputs = [*observations, *observations[:, 0], *observations[:, 0].tolist()]
        return [model.predict(each, deterministic=mode)[0] for mode in (True, False) for each in inputs]

    for ours, stock in zip(run(None), run(get_sb3_class(name)), strict=True):
        assert (type(ours), ours.shape, ours.dtype) == (type(stock), stock.shape, stock.dtype)
        assert np.allclose(ours, stock, atol=1e-5)


@pytest.mark.parametrize("n_steps", [16, 48])
def test_discrete_observation_out_of_range_raises(n_steps):
    model = build_tiny_model(
        "PPO", create_tracer_envs("PPO", observation_space=spaces.Discrete(3)), n_steps=n_steps, device="cpu"
    ).learn(96)
    for _ in range(20):
        model.predict(np.array(1))
    with pytest.raises(RuntimeError, match="num_classes"):
        model.predict(np.array(7))


@pytest.mark.parametrize("space", ACTION_SPACES)
def test_seeded_run_is_reproducible(space):
    first, second = (
        build_tiny_model("PPO", create_tracer_envs("PPO", action_space=ACTION_SPACES[space])).learn(192)
        for _ in range(2)
    )
    assert count_launches(first, "update") and th.equal(flatten_weights(first), flatten_weights(second))


@pytest.mark.parametrize("name", ["PPO", "TRPO", "DQN"])
def test_chunked_convolutions_give_the_same_weights(name):
    def run(fast):
        env = create_tracer_envs(name, observation_space=spaces.Box(0, 255, (84, 84, 4), np.uint8))
        settings = {
            "DQN": {"learning_starts": 38},
            "PPO": {"n_steps": 20, "n_epochs": 2},
            "TRPO": {"n_steps": 20, "cg_max_steps": 1},
        }
        cnn = {"features_extractor_kwargs": {"features_dim": 96}, "optimizer_class": th.optim.SGD}
        return flatten_weights(
            build_tiny_model(name, env, batch_size=40, fast=fast, policy_kwargs=cnn, **settings[name]).learn(40)
        )

    assert th.allclose(run(True), run(False), atol=1e-5)


def test_predict_works_in_threads_and_inference_mode():
    model, observations = build_tiny_model("SAC"), np.random.default_rng(0).normal(size=(400, 4))
    with th.inference_mode():
        expected = [model.predict(each, deterministic=True)[0] for each in observations]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda each: model.predict(each, deterministic=True)[0], observations))
    assert count_launches(model, "predict") > 300 and np.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_copy_of_model_with_graphs_trains_independently(name):
    model = build_tiny_model(name).learn(128)
    for _ in range(12):
        model.predict(np.zeros(4))
    before, clone = flatten_weights(model), cloudpickle.loads(cloudpickle.dumps(model))
    assert not th.equal(flatten_weights(clone.learn(128)), before) and th.equal(flatten_weights(model), before)


def test_large_batch_is_captured_later():
    model, launch_counts = build_tiny_model("SAC"), []
    for _ in range(70):
        model.predict(np.zeros((8192, 4), np.float32))
        launch_counts.append(count_launches(model, "predict"))
    assert launch_counts[64:] == [0, 1, 2, 3, 4, 5]


def test_extractor_is_captured_around_after_module_init_is_wrapped(monkeypatch):
    """``torch.compile`` and ``torch.export`` wrap it for the rest of the process."""
    init = th.nn.Module.__init__
    monkeypatch.setattr(th.nn.Module, "__init__", lambda *args, **kwargs: init(*args, **kwargs))
    model = build_tiny_model("PPO", policy_kwargs={"features_extractor_class": Scaled}).learn(64)
    assert count_launches(model, "update") and count_launches(model, "acting")
