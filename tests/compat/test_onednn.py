import pytest
import torch as th
from torch import nn

from sb3_safe.compat import onednn
from sb3_safe.compat.torch_internals import onednn_linear

pytestmark = pytest.mark.skipif(onednn_linear is None, reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def limit_mkl_to_avx2(monkeypatch):
    monkeypatch.setattr(onednn, "_is_mkl_limited_to_avx2", lambda: True)


def test_large_layer_matches_torch_in_output_and_two_derivatives():
    layer, inputs, results = nn.Linear(600, 300), th.randn(32, 600, requires_grad=True), []
    for output in (onednn.apply_linear(layer, inputs), layer(inputs)):
        gradients = th.autograd.grad(output.sin().sum(), [inputs, *layer.parameters()], retain_graph=True)
        (input_gradient,) = th.autograd.grad(output.sin().sum(), inputs, create_graph=True)
        results.append([output, *gradients, *th.autograd.grad(input_gradient.square().sum(), layer.weight)])
    assert results[0][0].grad_fn.name() != results[1][0].grad_fn.name()
    th.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_onednn_is_not_used_for_float64_or_when_disabled(monkeypatch):
    left, right = th.ones(2, 200, 200)
    assert onednn.is_onednn_faster(left, right)
    assert not onednn.is_onednn_faster(left.double(), right.double())
    monkeypatch.setattr(th.backends.mkldnn, "enabled", False)
    assert not onednn.is_onednn_faster(left, right)
