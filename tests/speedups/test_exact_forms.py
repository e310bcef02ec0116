"""Each optimized implementation gives the library's results."""

import copy

import numpy as np
import pytest
import torch as th
from sb3_contrib.common.torch_layers import BatchRenorm1d
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common import utils

from sb3_safe.compat.patching import Patches
from sb3_safe.speedups import quantiles
from sb3_safe.speedups.buffers import compute_explained_variance
from sb3_safe.speedups.renorm import iterate_renorm_replacements


@pytest.mark.parametrize(
    ("current", "target", "sum_over_quantiles"), [((9, 7), (9, 5), True), ((9, 2, 7), (9, 1, 11), False)]
)
def test_quantile_loss_and_gradient_match_sb3_contrib(current, target, sum_over_quantiles):
    th.manual_seed(0)
    current, target = (2 * th.randn(current)).double().requires_grad_(), (2 * th.randn(target)).double()
    losses = [
        loss(current, target, sum_over_quantiles=sum_over_quantiles)
        for loss in (quantile_huber_loss, quantiles.compute_quantile_huber_loss)
    ]
    th.testing.assert_close(*((loss, th.autograd.grad(loss, current)) for loss in losses), rtol=1e-6, atol=1e-8)


def test_batch_renormalization_matches_before_and_after_warmup():
    th.manual_seed(0)
    reference = BatchRenorm1d(5, momentum=0.3, warmup_steps=2).double()
    for parameter in reference.parameters():
        th.nn.init.normal_(parameter)
    optimized = copy.deepcopy(reference)
    with Patches() as patches:
        (replacement,) = iterate_renorm_replacements(optimized)
        patches.replace_unmodified(*replacement)
        for step in range(8):
            batch, results = (step * th.randn(6, 5) + th.randn(6, 5) + 3 * step).double().requires_grad_(), []
            for layer in (reference, optimized):
                outputs = layer.train(step != 5)(batch)
                gradients = th.autograd.grad(outputs.sin().sum(), [batch, *layer.parameters()])
                results.append((outputs, gradients, layer.state_dict()))
            th.testing.assert_close(*results)


@pytest.mark.parametrize("size", [1, 5, 40, 4097])
def test_explained_variance_is_sb3s_bit_for_bit(size):
    values, returns = np.random.default_rng(size).normal(3, 50, (2, size)).astype(np.float32)
    np.testing.assert_equal(compute_explained_variance(values, returns), utils.explained_variance(values, returns))
