import pytest

from sb3_safe import FaultWarning, NumericalError
from sb3_safe.diagnostics.divergence import DivergenceDetector, TaskScale
from sb3_safe.diagnostics.remedies import infer_settings
from sb3_safe.guards.preflight import get_constructor_settings
from tests.helpers import DISCRETE, build_tiny_model, create_tracer_envs, get_messages, is_finite

UNIT_SCALE = TaskScale(reward=1.0, gamma=0.99)


def feed_values(key, values, settings=None, scale=UNIT_SCALE):
    """Return the messages for each of the successive values of one log key."""
    detector = DivergenceDetector({}, settings or {"learning_rate": 3e-4})
    return [detector.add_update({key: value}, timestep, scale) for timestep, value in enumerate(values)]


def test_diverging_std_is_reported_once_and_explains_the_overflow():
    model = build_tiny_model("PPO", ent_coef=1.0, learning_rate=0.2, n_epochs=8)
    with pytest.warns(Warning) as records, pytest.raises(NumericalError, match=r"std went from .* lower ent_coef"):
        model.learn(10_000)
    first, *others = get_messages(records)
    assert first.startswith("Training is diverging") and "The best mean return so far was" in first
    assert not any(message.startswith("Training is diverging. The policy's") for message in others)
    assert is_finite(model) and (model.ent_coef, model.learning_rate) == (1.0, 0.2)


@pytest.mark.parametrize("name", ["SAC", "TQC", "CrossQ"])
def test_unreachable_target_entropy_is_reported(name):
    model = build_tiny_model(name, target_entropy=9.0, learning_rate=0.2)
    with pytest.warns(FaultWarning, match="target_entropy"):
        model.learn(500, lambda *_: model.log_ent_coef.item() < 14)


def increase_target_values(model):
    target = getattr(model, "q_net_target", None) or model.critic_target
    list(target.parameters())[-1].data += 1.1**model._n_updates
    return model._n_updates < 250


@pytest.mark.parametrize(("name", "settings"), [("DQN", {}), ("DDPG", {"tau": 1.0})])
def test_diverging_q_values_are_reported_while_finite(name, settings):
    model = build_tiny_model(name, learning_rate=0.1, **settings)
    with pytest.warns(FaultWarning, match="critic's values"):
        model.learn(1000, lambda *_: increase_target_values(model))
    assert model.health.total == 0


@pytest.mark.parametrize("name", ["PPO", "A2C", "MaskablePPO", "DQN", "TD3"])
def test_divergence_from_the_first_update_is_reported(name):
    model = build_tiny_model(
        name, create_tracer_envs(name, **({} if name == "TD3" else {"action_space": DISCRETE})), learning_rate=3e4
    )
    with pytest.warns(FaultWarning, match=r"diverging.* \(learning_rate=30000\)"):
        model.learn(192)


def test_large_first_value_needs_a_known_scale_and_must_persist():
    assert [bool(each) for each in feed_values("train/value_loss", [1e11] * 4)] == [False, False, True, False]
    assert not any(feed_values("train/value_loss", [1e11, 1e10, 1e3, 1e3]))
    assert not any(feed_values("train/value_loss", [1e11] * 4, scale=UNIT_SCALE._replace(is_known=False)))


def test_large_rewards_are_not_a_divergence():
    env = create_tracer_envs("SAC", faults=lambda step: {"reward": 1e6 * (step > 60)})
    with pytest.warns(UserWarning, match="Normalize the rewards"):
        assert build_tiny_model("SAC", env, learning_rate=0.01).learn(400).health.divergence_summary == ""


@pytest.mark.parametrize(("key", "normal", "large"), [("train/approx_kl", 0.02, 50.0), ("train/grad_norm", 1.0, 1e9)])
def test_three_consecutive_outliers_are_reported_and_one_is_not(key, normal, large):
    messages = feed_values(key, [normal, large, normal, *[large] * 5])
    assert [bool(each) for each in messages] == [False] * 5 + [True, False, False]
    assert "learning_rate" in messages[5][0]


@pytest.mark.parametrize(
    ("name", "settings", "key", "last_value", "expected"),
    [
        ("PPO", {"ent_coef": 0.1}, "std", 1e9, "lower ent_coef, or lower the policy's learning_rate"),
        ("A2C", {}, "std", 1e9, "lower the policy's learning_rate"),
        ("TRPO", {}, "std", 1e9, "lower target_kl"),
        ("TQC", {}, "std", 1e9, "lower target_entropy, or lower the policy's learning_rate"),
        ("SAC", {"ent_coef": 0.1}, "std", 1e9, "lower ent_coef, or lower the policy's learning_rate"),
        ("SAC", {}, "std", 1e-9, "lower the policy's learning_rate, or raise target_entropy"),
        ("CrossQ", {}, "actor_loss", 1e9, "lower learning_rate, or lower gamma, or normalize"),
        ("DDPG", {}, "actor_loss", 1e9, "lower learning_rate, or lower gamma, or lower tau, or normalize"),
        ("QRDQN", {}, "loss", 1e9, "lower learning_rate, or lower gamma, or lower tau, or raise target_update"),
        ("MaskablePPO", {}, "approx_kl", 1e9, "lower learning_rate, or lower n_epochs, or set target_kl"),
    ],
)
def test_remedies_name_only_settings_of_the_algorithm(name, settings, key, last_value, expected):
    model = build_tiny_model(name, **settings)
    messages = feed_values(f"train/{key}", [1.0, *[last_value] * 3], get_constructor_settings(type(model), vars(model)))
    assert f": {expected}" in next(filter(None, messages))[0]


def test_remedies_for_a_log_follow_its_keys():
    (message,) = feed_values("train/std", [1.0, 1e3], infer_settings({"train/std", "train/ent_coef"}, None))[1]
    assert "lower target_entropy" in message and "lower ent_coef" not in message
