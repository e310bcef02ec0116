import pytest
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from tests.diagnostics.helpers import assert_one_message, record_learn
from tests.helpers import build_tiny_model, create_tracer_envs


class Extractor(BaseFeaturesExtractor):
    """Applies ``network``, and holds ``container`` without using it."""

    def __init__(self, observation_space, create_network=lambda: nn.Linear(4, 4), create_container=list):
        super().__init__(observation_space, 4)
        self.network, self.container = create_network(), create_container()

    def forward(self, observations):
        return self.network(observations)


class PretrainedExtractor(Extractor):
    def __init__(self, observation_space, has_weights=True):
        super().__init__(observation_space)
        if has_weights:
            self.network.load_state_dict({"weight": th.eye(4), "bias": th.zeros(4)})


def build_model(name, extractor_class=Extractor, policy_kwargs=(), **arguments):
    extractor = {"features_extractor_class": extractor_class, "features_extractor_kwargs": arguments}
    return build_tiny_model(name, policy_kwargs=extractor | dict(policy_kwargs))


def create_frozen_layer():
    return nn.Linear(4, 4).requires_grad_(False)


def create_initialized_layer():
    layer = nn.Linear(4, 4)
    nn.init.xavier_uniform_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("name", "create_container", "pattern"),
    [
        ("PPO", lambda: [nn.Linear(2, 2)], "Extractor.container is a plain list with 6 trainable .*ModuleList"),
        ("SAC", lambda: {"a": [nn.Linear(2, 2)]}, r"plain dict .*nn\.ModuleDict"),
        ("DQN", lambda: (nn.Parameter(th.ones(3)),), r"plain tuple .*nn\.ParameterList"),
    ],
)
def test_layers_in_a_plain_container_are_reported(name, create_container, pattern):
    assert_one_message(record_learn(build_model(name, create_container=create_container), 16), pattern)


@pytest.mark.parametrize(
    "create_container",
    [
        lambda: [create_frozen_layer()],
        lambda: [nn.Linear(2, 2).eval()],
        lambda: [nn.ReLU()],
        lambda: nn.ModuleList([nn.LSTM(2, 2)]),
    ],
    ids=["frozen", "eval mode", "no weights", "registered"],
)
def test_harmless_container_gives_no_warning(create_container):
    assert record_learn(build_model("PPO", create_container=create_container), 16) == []


@pytest.mark.parametrize("name", ["PPO", "A2C", "TRPO", "MaskablePPO", "RecurrentPPO"])
def test_pretrained_weights_that_ortho_init_erases_are_reported(name):
    for model in (build_model(name, PretrainedExtractor), build_model(name, create_network=create_frozen_layer)):
        assert_one_message(record_learn(model, 0), "ortho_init=True.* features_extractor.network ")


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: build_model("PPO", PretrainedExtractor, {"ortho_init": False}),
        lambda: build_model("PPO", PretrainedExtractor, has_weights=False),
        lambda: build_model("PPO", create_network=create_initialized_layer),
        lambda: build_model("SAC", PretrainedExtractor),
    ],
    ids=["ortho_init off", "nothing loaded", "custom initialization", "off-policy"],
)
def test_weights_that_are_not_lost_give_no_warning(create_model):
    assert record_learn(create_model(), 0) == []


def test_weights_that_are_restored_after_construction_give_no_warning():
    model = build_model("PPO", PretrainedExtractor)
    model.policy.features_extractor.network.weight.data.copy_(th.eye(4))
    assert record_learn(model, 0) == []
    model.save("model")
    assert record_learn(type(model).load("model", create_tracer_envs("PPO")), 0) == []


@pytest.mark.parametrize("name", ["PPO", "MaskablePPO", "RecurrentPPO"])
def test_dropout_in_the_actor_is_reported(name):
    messages = record_learn(build_model(name, create_network=lambda: nn.Dropout(0.2)), 32)
    assert_one_message(messages, r"features_extractor.network applies dropout with p=0\.2")


class AlwaysInEvalMode(nn.Dropout):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    ("name", "create_network"), [("A2C", nn.Dropout), ("SAC", nn.Dropout), ("PPO", AlwaysInEvalMode)]
)
def test_dropout_that_moves_no_ratio_gives_no_warning(name, create_network):
    assert record_learn(build_model(name, create_network=create_network), 32) == []


def test_dropout_in_the_critic_gives_no_warning():
    model = build_tiny_model("PPO")
    model.policy.mlp_extractor.value_net.append(nn.Dropout())
    assert record_learn(model, 32) == []
