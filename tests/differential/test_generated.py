"""Seeded draws of algorithms, networks, spaces and changes during learn."""

from itertools import cycle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.differential.harness import assert_same_results, get_timestep_count
from tests.helpers import ACTION_SPACES, GOALS, VECTOR, CallAt, create_tracer_envs

STABLE_ALGORITHMS = ["PPO", "A2C", "MaskablePPO", "RecurrentPPO", "SAC", "TD3", "DDPG", "TQC", "DQN", "QRDQN"]
OBSERVATIONS = [VECTOR, GOALS, spaces.Discrete(5), spaces.Dict(vector=VECTOR, choice=spaces.Discrete(3))]


def get_capture_timestep_count(name):
    """Enough timesteps in two envs for one capture. RecurrentPPO's batches have several shapes, and so need more."""
    return get_timestep_count(name) // (1 if name == "RecurrentPPO" else 2)


class SineActivation(nn.Module):
    """A user-defined activation with a parameter."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(th.ones(()))

    def forward(self, x):
        return th.sin(self.gain * x)


class NoiseLayer(nn.Module):
    def forward(self, x):
        return x + th.as_tensor(np.random.normal(0, 0.1, x.shape), dtype=x.dtype)


class InPlaceLayer(nn.Module):
    def forward(self, x):
        return x if x.requires_grad else x.mul_(0.5)


class IntermittentBiasLinear(nn.Linear):
    """Its bias gets a gradient on some calls only."""

    call_count = 0

    def forward(self, x):
        self.call_count += 1
        return nn.functional.linear(x, self.weight, self.bias if self.call_count % 3 else None)


LAYERS = [
    SineActivation,
    NoiseLayer,
    InPlaceLayer,
    nn.Tanh,
    lambda: nn.Dropout(0.1),
    lambda: nn.LayerNorm(4),
    lambda: IntermittentBiasLinear(4, 4),
]


class SequentialExtractor(BaseFeaturesExtractor):
    def __init__(self, space, layers):
        super().__init__(space, 4)
        self.layers = nn.Sequential(*(layer() for layer in layers), nn.Linear(4, 4))

    def forward(self, x):
        return self.layers(x)


@settings(max_examples=14)
@given(
    st.sampled_from(STABLE_ALGORITHMS),
    st.sampled_from(OBSERVATIONS),
    st.sampled_from(list(ACTION_SPACES.values())),
    st.integers(1, 3),
)
def test_generated_spaces_match_sb3(name, observation_space, action_space, n_envs):
    supports_action_space = name in ("PPO", "A2C") or (
        name == "MaskablePPO" and not isinstance(action_space, spaces.Box)
    )

    def run_script(side):
        env = create_tracer_envs(
            name,
            *[{}] * n_envs,
            observation_space=observation_space,
            **{"action_space": action_space} if supports_action_space else {},
        )
        side.build(name, env).learn(get_capture_timestep_count(name) * max(n_envs, 2) // 2)

    assert_same_results(run_script)


@settings(max_examples=24)
@given(
    st.sampled_from(STABLE_ALGORITHMS),
    st.none() | st.lists(st.sampled_from(LAYERS), max_size=3),
    st.sampled_from([nn.Tanh, nn.ELU, nn.SiLU, nn.GELU, SineActivation]),
    st.sampled_from([[], [8], [6, 5]]),
    st.sampled_from([th.optim.Adam, th.optim.AdamW, th.optim.RMSprop, th.optim.Adagrad]),
    st.booleans(),
)
def test_generated_networks_and_optimizers_match_sb3(name, layers, activation, widths, optimizer, shared):
    kwargs = {"activation_fn": activation, "net_arch": widths, "optimizer_class": optimizer}
    if layers is not None:
        kwargs |= {"features_extractor_class": SequentialExtractor, "features_extractor_kwargs": {"layers": layers}}
    if "DQN" not in name:
        kwargs["share_features_extractor"] = shared
    # With padding, the shapes of a batch keep changing. A critic's activations are downstream of the actor's layers.
    is_padded = name == "RecurrentPPO" and (layers is not None or activation is SineActivation)
    is_interior = name in ("SAC", "TD3", "DDPG", "TQC") and activation is SineActivation
    captured = ["acting"] if is_padded or is_interior else ["update"]
    assert_same_results(
        lambda side: side.build(name, policy_kwargs=kwargs).learn(get_capture_timestep_count(name)), captured
    )


def use_module_list(model):
    for critic in (model.critic, model.critic_target):
        critic.q_networks = nn.ModuleList(critic.q_networks)


def override_method(owner, name, transform):
    """Give an object a subclass whose method transforms the result, by a factor that depends on its call count."""

    def call_and_transform(self, *args, **kwargs):
        calls.append(name)
        return transform(getattr(base, name)(self, *args, **kwargs), 1 - len(calls) % 3 / 10)

    calls, base = [], type(owner)
    owner.__class__ = type("Custom", (base,), {name: call_and_transform})


def scale_all(values, factor):
    return values * factor if th.is_tensor(values) else tuple(each * factor for each in values)


def scale_rewards(batch, factor):
    return batch._replace(rewards=batch.rewards * factor)


def sample_target_subset(model):
    def select_critics(values, _):
        return (
            values[:, : np.random.randint(1, 3)].repeat(1, 2, 1)
            if th.is_tensor(values)
            else values[np.random.randint(2) :] or values
        )

    override_method(model.critic_target, "forward", select_critics)


class DelegatingOptimizer(th.optim.Optimizer):
    """It never calls ``Optimizer.__init__``, as wrappers such as Lookahead do not."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = (
            inner,
            inner.param_groups,
            inner.state,
            inner.defaults,
        )

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()


class DuckTypedOptimizer:
    __init__, zero_grad, step = DelegatingOptimizer.__init__, DelegatingOptimizer.zero_grad, DelegatingOptimizer.step


class DuckTypedBuffer:
    def __init__(self, inner):
        self.add, self.sample = inner.add, inner.sample


def split_groups(optimizer):
    parameters = optimizer.param_groups[0]["params"]
    return th.optim.Adam([{"params": parameters[1::2], "betas": (0.5, 0.9)}, {"params": parameters[::2]}], eps=1e-3)


def replace_optimizer(create):
    return lambda model: setattr(model.critic, "optimizer", create(model.critic.optimizer))


CUSTOM_CRITICS = [
    use_module_list,
    sample_target_subset,
    lambda model: override_method(model.critic, "forward", scale_all),
    lambda model: override_method(model.critic, "q1_forward", scale_all),
]
CUSTOM_ACTORS = [
    lambda model: override_method(model.actor, "forward", scale_all),
    lambda model: override_method(model.actor, "action_log_prob", scale_all),
    lambda model: override_method(model.actor, "extract_features", scale_all),
]
CUSTOM_BUFFERS = [
    lambda model: override_method(model.replay_buffer, "sample", scale_rewards),
    lambda model: setattr(model, "replay_buffer", DuckTypedBuffer(model.replay_buffer)),
]
CUSTOM_OPTIMIZERS = list(map(replace_optimizer, (DelegatingOptimizer, DuckTypedOptimizer, split_groups)))


@settings(max_examples=24)
@given(
    st.sampled_from(["SAC", "TD3", "TQC"]),
    st.lists(
        st.sampled_from(CUSTOM_CRITICS + CUSTOM_ACTORS + CUSTOM_BUFFERS + CUSTOM_OPTIMIZERS),
        min_size=1,
        max_size=2,
        unique=True,
    ),
    st.booleans(),
)
def test_generated_user_defined_components_match_sb3(name, customizations, is_captured_first):
    def run_script(side):
        model = side.build(name).learn(56 if is_captured_first else 10)
        for customize in customizations:
            customize(model)
        model.learn(48, reset_num_timesteps=False)

    assert_same_results(run_script, ["update"] if is_captured_first else [])


def get_trained_layers(model):
    modules = model.policy.named_modules()
    return [module for name, module in modules if isinstance(module, nn.Linear) and "target" not in name]


def clip_gradients(layer, seen):
    layer.weight.register_hook(lambda gradient: seen.append(1) or gradient.clamp(-0.01, 0.01))


def replace_forward(layer, _):
    forward = layer.forward
    layer.forward = lambda x: forward(x) / 2


CHANGES = [
    lambda layer, _: layer.requires_grad_(False),
    lambda layer, _: setattr(layer.weight, "data", layer.weight.data * 0.5),
    lambda layer, _: layer.weight.data.mul_(0.5),
    lambda layer, _: layer.reset_parameters(),
    lambda layer, _: layer.zero_grad(),
    lambda layer, seen: layer.register_forward_hook(lambda *args: seen.append(args[-1].mean().item())),
    lambda layer, _: layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * 0.9),
    lambda layer, seen: layer.register_full_backward_hook(lambda *_: seen.append(2)),
    lambda layer, seen: layer.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.sum().item())),
    clip_gradients,
    replace_forward,
]
# These change the list of weights, which a target network has to match.
REPARAMETRIZATIONS = [
    lambda layer, _: prune.l1_unstructured(layer, "weight", 0.3),
    lambda layer, _: parametrizations.weight_norm(layer),
]


# Each change meets an on-policy and an off-policy algorithm.
CHANGE_CASES = [
    *zip(cycle(STABLE_ALGORITHMS[:4]), CHANGES),
    *zip(cycle(STABLE_ALGORITHMS[4:]), CHANGES),
    *zip(["PPO", "A2C"], REPARAMETRIZATIONS, strict=True),
]


@pytest.mark.parametrize("case_index", range(len(CHANGE_CASES)))
def test_generated_changes_during_learn_match_sb3(case_index):
    name, layer_change = CHANGE_CASES[case_index]
    layer_index, change_step = np.random.default_rng(case_index).integers([0, 20], [100, 50]).tolist()
    source = ["env", "callback", "schedule"][case_index % 3]

    def run_script(side):
        pending = [layer_change]

        def change(*_):
            while pending:
                layers = get_trained_layers(model)
                pending.pop()(layers[layer_index % len(layers)], side.seen)

        def get_learning_rate(progress):
            if source == "schedule" and progress < change_step / 100:
                change()
            return 1e-3

        env = create_tracer_envs(
            name, {"faults": lambda step: (source == "env" and step == change_step and change()) or {}}, {}
        )
        model = side.build(name, env, learning_rate=get_learning_rate, policy_kwargs={"activation_fn": nn.Tanh})
        model.learn(get_timestep_count(name), CallAt(change_step * (source == "callback"), change))
        assert not pending

    assert_same_results(run_script, ["acting"])
