import pytest
import torch as th
from stable_baselines3.common import distributions as sb3

from sb3_safe.functional.kl import compute_kl_divergence, get_kl_parameters
from tests.helpers import INF

DISCRETE = {
    "categorical": lambda x: sb3.CategoricalDistribution(4).proba_distribution(x),
    "multi-categorical": lambda x: sb3.MultiCategoricalDistribution([2, 2]).proba_distribution(x),
    "bernoulli": lambda x: sb3.BernoulliDistribution(4).proba_distribution(x),
}
GAUSSIAN = {
    "gaussian": lambda x: sb3.DiagGaussianDistribution(2).proba_distribution(x[:, :2], x[:, 2:]),
    "squashed": lambda x: sb3.SquashedDiagGaussianDistribution(2).proba_distribution(x[:, :2], x[:, 2:]),
    "gsde": lambda x: sb3.StateDependentNoiseDistribution(2).proba_distribution(x[:, :2], th.zeros(2, 2), x[:, 2:]),
}


def compute_kl_and_gradient(create_distribution, old, new):
    new = th.as_tensor(new).requires_grad_()
    kl = compute_kl_divergence(
        get_kl_parameters(create_distribution(th.as_tensor(old))), get_kl_parameters(create_distribution(new))
    )
    return kl.detach(), th.autograd.grad(kl, new)[0]


@pytest.mark.parametrize("create_distribution", (DISCRETE | GAUSSIAN).values(), ids=DISCRETE | GAUSSIAN)
def test_value_and_gradient_agree_with_torch_where_torch_is_finite(create_distribution):
    old, new = th.randn(2, 5, 4, generator=th.Generator().manual_seed(0))
    kl, gradient = compute_kl_and_gradient(create_distribution, old, new)
    expected = sb3.kl_divergence(create_distribution(old), create_distribution(new.requires_grad_())).sum() / 5
    assert th.allclose(kl, expected)
    assert th.allclose(gradient, th.autograd.grad(expected, new)[0], atol=1e-5)


def test_underflowing_probability_gives_the_exact_kl():
    kl, gradient = compute_kl_and_gradient(
        DISCRETE["categorical"], [[0.0, 0.0, -INF, -INF]], [[0.0, -500.0, -INF, -900.0]]
    )
    assert kl.item() == pytest.approx(250 - 0.6931, abs=1e-3)
    assert gradient.tolist() == [pytest.approx([0.5, -0.5, 0, 0])]


@pytest.mark.parametrize("create_distribution", DISCRETE.values(), ids=DISCRETE)
@pytest.mark.parametrize("old", [0.0, -200.0, -3e38, -INF])
@pytest.mark.parametrize("new", [0.0, -200.0, -3e38, -INF])
def test_kl_is_finite_for_a_vanishing_probability(create_distribution, old, new):
    kl, gradient = compute_kl_and_gradient(create_distribution, [[old, 0.0, 1.0, 0.0]] * 8, [[new, 0.0, 1.0, 0.0]] * 8)
    assert kl.isfinite() and gradient.isfinite().all()
    assert kl > 0.01 if (old == 0) != (new == 0) else kl == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("old", [-80.0, 0.0, 40.0])
@pytest.mark.parametrize("new", [-80.0, -20.0, 40.0])
def test_kl_is_finite_for_an_extreme_std(old, new):
    kl, gradient = compute_kl_and_gradient(GAUSSIAN["gaussian"], [[0.0, 5.0, old, old]], [[1.0, 0.0, new, new]])
    assert kl.isfinite() and kl >= 0 and gradient.isfinite().all()
