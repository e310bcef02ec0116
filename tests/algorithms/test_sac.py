import copy

import pytest
import torch as th

from sb3_safe import SafeSAC
from sb3_safe.algorithms.runtime import get_runtime
from tests.helpers import INF, build_tiny_model, create_tracer_envs, flatten_weights


@pytest.mark.parametrize("fast", [False, True])
def test_infinite_log_probability_changes_nothing_without_an_entropy_term(fast):
    model = build_tiny_model("SAC", ent_coef=0.0, fast=fast)
    action_log_prob = model.actor.action_log_prob

    def get_infinite_log_prob(observations):
        actions, log_prob = action_log_prob(observations)
        return actions, log_prob * INF

    model.actor.action_log_prob = get_infinite_log_prob
    assert th.allclose(
        flatten_weights(model.learn(64)),
        flatten_weights(build_tiny_model("SAC", ent_coef=0.0, fast=fast).learn(64)),
        atol=1e-6,
    )


@pytest.mark.parametrize("use_sde", [False, True])
def test_kl_penalty_limits_the_update_with_and_without_fast(use_sde):
    def train_model(**settings):
        return build_tiny_model("SAC", use_sde=use_sde, learning_rate=3e-3, **settings).learn(96, log_interval=None)

    unpenalized, exact, fast = (
        train_model(kl_coef=1e-9),
        train_model(kl_coef=30.0, fast=False),
        train_model(kl_coef=30.0),
    )
    assert 0 < fast.logger.name_to_value["train/kl"] < unpenalized.logger.name_to_value["train/kl"] / 4
    assert th.allclose(flatten_weights(fast), flatten_weights(exact), atol=1e-3)


def test_reference_is_a_polyak_average_of_the_actor():
    model = build_tiny_model("SAC", kl_coef=0.1, tau=0.25).learn(64)
    before = copy.deepcopy(get_runtime(model).update.average.mu.weight)
    model.train(1)
    assert th.allclose(get_runtime(model).update.average.mu.weight, 0.75 * before + 0.25 * model.actor.mu.weight)
    assert not th.equal(get_runtime(model).update.average.mu.weight, model.actor.mu.weight)


def test_average_actor_survives_saving():
    model = build_tiny_model("SAC", kl_coef=0.1, tau=1e-9, learning_rate=0.01).learn(64)
    model.save("model")
    loaded = SafeSAC.load("model", create_tracer_envs("SAC"), device="cpu").learn(12)
    assert th.allclose(get_runtime(loaded).update.average.mu.weight, get_runtime(model).update.average.mu.weight)
