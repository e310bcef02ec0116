import pytest

from sb3_safe import AdaptiveKLCallback, SafePPO
from tests.helpers import build_tiny_model


@pytest.mark.parametrize(("target", "expected"), [(1e-12, 4.0), (1e3, 0.25)])
def test_kl_coef_moves_toward_the_target_and_is_clamped(target, expected):
    model = build_tiny_model("PPO", kl_coef=1.0).learn(32, AdaptiveKLCallback(target, bounds=(0.25, 4.0)))
    assert model.kl_coef == pytest.approx(1.5 if expected > 1 else 1 / 1.5)
    assert model.learn(192, AdaptiveKLCallback(target, bounds=(0.25, 4.0))).kl_coef == expected


@pytest.mark.parametrize("name", ["PPO", "MaskablePPO"])
@pytest.mark.parametrize(("target", "expected"), [(1e-15, 2e-4), (1e3, 6e-4)])
def test_learning_rate_reaches_the_optimizer(name, target, expected):
    model = build_tiny_model(name).learn(160, AdaptiveKLCallback(target, "learning_rate", bounds=(2e-4, 6e-4)))
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(expected)


def test_kl_converges_near_the_target():
    model = build_tiny_model("PPO", n_epochs=10).learn(
        32 * 30, AdaptiveKLCallback(2e-3, "learning_rate", bounds=(1e-5, 1))
    )
    assert 2e-4 < model.logger.name_to_value["train/approx_kl"] < 2e-2


def test_sac_gets_an_initial_kl_coef_and_adjusts_every_inverse_tau_updates():
    assert build_tiny_model("SAC", tau=0.1).learn(8 + 2 * 25, AdaptiveKLCallback(1e-15)).kl_coef == pytest.approx(
        0.2 * 1.5**2
    )


def test_unsupported_models_are_rejected():
    with pytest.raises(TypeError, match="SafeA2C"):
        build_tiny_model("A2C").learn(32, AdaptiveKLCallback(0.01))
    with pytest.raises(ValueError, match="measures no KL"):
        build_tiny_model("SAC").learn(32, AdaptiveKLCallback(0.01, "learning_rate"))


def test_user_defined_kl_coef_is_not_adapted():
    class UserPPO(SafePPO):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.kl_coef = 3.0

    with pytest.raises(TypeError, match="UserPPO defines its own kl_coef"):
        build_tiny_model("PPO", cls=UserPPO).learn(32, AdaptiveKLCallback(0.01))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("target", [0, "0.01", None, True, float("nan")]),
        ("adapt", ["lr", ["kl_coef"]]),
        ("factor", [1, "2", float("inf")]),
        ("bounds", [0.1, (), (1, 2, 3), (0, 1), (2, 1), ("1", "2")]),
    ],
)
def test_invalid_arguments_are_rejected_by_name(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name}.* must be"):
            AdaptiveKLCallback(**{"target": 0.01, name: value})
