"""Code and tensors that a graph could miss: each either runs eagerly, or invalidates the graph when it changes."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from tests.differential.harness import assert_same_results, get_timestep_count
from tests.helpers import ALL, DISCRETE, IMAGE, CallAt, build_tiny_model, create_tracer_envs, get_sb3_class


def get_modes(capsys, function_name):
    prefix = f"sb3_safe: {function_name} "
    return [line.removeprefix(prefix) for line in capsys.readouterr().out.splitlines() if line.startswith(prefix)]


def test_override_in_a_class_from_type_is_named_and_follows_its_state(capsys):
    temperatures = []

    def get_distribution(self, latent):
        return self.action_dist.proba_distribution(self.action_net(latent) / temperatures[-1])

    def run_script(side):
        temperatures.append(1.0)
        policy = type("Tempered", (ActorCriticPolicy,), {"_get_action_dist_from_latent": get_distribution})
        model = side.build("PPO", create_tracer_envs("PPO", action_space=DISCRETE), policy=policy, verbose=1)
        model.learn(128, CallAt(40, lambda _: temperatures.append(0.1)))

    assert not assert_same_results(run_script, []).launch_counts["update"]
    (mode,) = get_modes(capsys, "the update")
    assert mode.startswith("runs eagerly, because get_distribution (") and __file__ in mode


def test_tensor_attribute_gets_sb3s_gradient():
    def run_script(side):
        model = side.build("PPO")
        layer, shift = model.policy.value_net, th.zeros(1, requires_grad=True)
        del layer.bias
        layer.bias = shift
        model.learn(192)
        side.seen.append(shift.grad.item())

    assert_same_results(run_script, ["acting"])


def test_layer_outside_the_module_tree_is_trained():
    def run_script(side):
        model = side.build("SAC")
        extra = nn.Sequential(nn.Linear(6, 1))
        for critic in (model.critic, model.critic_target):
            critic.q_networks[1] = extra
        model.critic.optimizer.add_param_group({"params": list(extra.parameters())})
        model.learn(96)
        side.seen += extra[0].weight.flatten().tolist()

    assert_same_results(run_script, ["acting"])


def transpose_weight(model):
    layer = model.policy.mlp_extractor.policy_net[2]
    layer.weight.data = layer.weight.data.T


def reassign_class(model):
    model.policy.mlp_extractor.policy_net[1].__class__ = nn.Softsign


def reset_step_counters(model):
    for state in model.policy.optimizer.state.values():
        state["step"] = th.tensor(0)


@pytest.mark.parametrize(
    "change", [transpose_weight, reassign_class, reset_step_counters, lambda model: model.policy.share_memory()]
)
def test_change_that_keeps_every_attribute_takes_effect(change):
    assert_same_results(
        lambda side: side.build("PPO", policy_kwargs={"net_arch": [8, 8]}).learn(256, CallAt(70, change))
    )


def test_gsde_noise_of_another_shape_gets_its_own_graph():
    def run_script(side):
        model = side.build("SAC", use_sde=True).learn(64)
        for batch_size in (1, 2):
            model.actor.reset_noise(batch_size)
            side.seen += [model.predict(np.ones((2, 4)))[0] for _ in range(12)]

    assert_same_results(run_script)


def test_critic_only_step_keeps_the_actors_gradient():
    def run_script(side):
        def record_gradient(*_):
            gradient = model.actor.mu[0].weight.grad
            side.seen.append(-1 if gradient is None else gradient.norm().item())
            model.actor.optimizer.zero_grad()
            return True

        model = side.build("TD3")
        model.learn(96, record_gradient)

    assert_same_results(run_script)


def test_step_hook_sees_the_distribution_of_its_minibatch():
    def run_script(side):
        model = side.build("PPO")
        model.policy.optimizer.register_step_post_hook(
            lambda *_: side.seen.append(model.policy.action_dist.distribution.loc[0, 0].item() * 1e4)
        )
        model.learn(128)

    assert_same_results(run_script)


def test_extractor_gets_images_in_sb3s_memory_layout():
    def run_script(side):
        class Extractor(BaseFeaturesExtractor):
            def __init__(self, space):
                super().__init__(space, 4)

            def forward(self, images):
                side.seen.append(images.stride())
                return images.flatten(1)[:, :4]

        space = type(IMAGE)(0, 255, (36, 36, 3), np.uint8)
        env = create_tracer_envs("PPO", observation_space=space)
        side.build("PPO", env, policy_kwargs={"features_extractor_class": Extractor}).learn(96)

    assert_same_results(run_script)


@pytest.mark.parametrize("fast", [True, False])
def test_separate_parameter_groups_are_captured(fast):
    def run_script(side):
        model = side.build("PPO")
        named = list(model.policy.named_parameters())
        critic = [parameter for name, parameter in named if "value" in name]
        actor = [parameter for name, parameter in named if "value" not in name]
        model.policy.optimizer = th.optim.Adam([{"params": critic, "weight_decay": 0.1}, {"params": actor}], eps=1e-3)
        model.learn(192)

    assert_same_results(run_script, ["update"] if fast else [], 1e-3 if fast else 0, fast=fast)


def test_repeatedly_invalidated_graph_is_reported_as_eager(capsys):
    def replace_memory(*_):
        for parameter in model.policy.parameters():
            parameter.data = parameter.data.clone()
        return True

    model = build_tiny_model("DQN", verbose=1, gradient_steps=12)
    model.learn(32, replace_memory, log_interval=None)
    assert "keeps changing" in get_modes(capsys, "the update")[-1]


@pytest.mark.parametrize("name", ALL)
def test_logged_values_have_sb3s_types(name):
    expected, actual = (
        build_tiny_model(name, cls=cls).learn(get_timestep_count(name) // 4).logger
        for cls in (get_sb3_class(name), None)
    )
    keys = [key for key in expected.name_to_value if key.startswith("train/")]
    assert keys and {key: type(actual.name_to_value[key]) for key in keys} == {
        key: type(expected.name_to_value[key]) for key in keys
    }
