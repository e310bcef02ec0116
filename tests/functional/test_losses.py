import pytest
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_safe.functional import losses


def test_term_with_a_zero_coefficient_is_not_evaluated():
    total = losses.compute_weighted_sum(th.tensor(1.0), (0.0, lambda: 1 / 0), (0.5, lambda: th.tensor(4.0)))
    assert total == 3


def test_clipped_surrogate_takes_the_pessimistic_bound():
    advantages, ratio = th.tensor([1.0, 1.0, -1.0, -1.0]), th.tensor([2.0, 0.5, 2.0, 0.5])
    assert losses.compute_clipped_surrogate(advantages, ratio, 0.2) == pytest.approx(-(1.2 + 0.5 - 2.0 - 0.8) / 4)


@pytest.mark.parametrize("advantage", [1.0, -1.0, 0.0])
def test_overflowing_ratio_gives_a_finite_gradient(advantage):
    log_prob = th.tensor([0.0, 0.0], requires_grad=True)
    ratio = losses.compute_bounded_log_ratio(log_prob, th.tensor([-500.0, 0.0])).exp()
    losses.compute_clipped_surrogate(th.tensor([advantage, 1.0]), ratio, 0.2).backward()
    assert log_prob.grad.tolist() == [0.0, -0.5]


def test_soft_td_target_matches_a_manual_calculation():
    q = losses.compute_min_q([th.tensor([[3.0], [5.0]]), th.tensor([[4.0], [1.0]])])
    values = losses.compute_soft_value(q, th.tensor([[-2.0], [-2.0]]), 0.5)
    batch = ReplayBufferSamples(None, None, None, dones=th.tensor([[0.0], [1.0]]), rewards=th.ones(2, 1))
    assert losses.compute_td_target(batch, 0.5, values).tolist() == [[3.0], [1.0]]
