"""Every kernel gives what torch gives, for the value and the gradient, on inputs other than those it recorded."""

from unittest import mock

import pytest
import torch as th
from torch.nn import functional as F

from sb3_safe.compat import onednn
from sb3_safe.compat.torch_internals import onednn_linear
from sb3_safe.engine import observer
from sb3_safe.engine.backends.numpy_kernels import LOWERINGS
from sb3_safe.engine.cache import GraphCache
from sb3_safe.engine.plan import GraphDependencies
from tests.helpers import INF, NAN, build_tiny_model, count_launches, flatten_weights

FUNCTIONS = {
    "arithmetic": lambda x, y: (
        (1 - x.abs() * y[0] + th.sub(x, y, alpha=0.5) / (2 + y**2).sqrt()).neg() * (x * x + 1).reciprocal()
    ),
    "logs": lambda x, y: x.exp().log1p() + (y.abs() + 1).log().tanh(),
    "masks": lambda x, y: (
        th.where(~(x > y) & (x != 0) | (y <= -1) | x.isnan(), x, y[0]).masked_fill(x >= 1, 3.0) + (x < 0).float()
    ),
    "logic": lambda x, y: x * th.logical_or(x > 0, th.logical_not(y == 0)),
    "extremes": lambda x, y: th.maximum(x, y).min(1, keepdim=True).values + th.minimum(x, y).max(0).values + x.max(),
    "clamps": lambda x, y: x.clamp(-1, 1) + x.clamp(min=y) + x.relu() + y.clamp_min(0.5),
    "products": lambda x, y: F.linear(x, y, y[:, 0]) @ y + (x @ y.T)[:, :1],
    "sums": lambda x, y: x.sum(0) + x.mean(1, keepdim=True) + y.T.sum(1) + y.mean() + x[None].sum(1),
    "moments": lambda x, y: x.std() + F.mse_loss(x, y) + th.linalg.vector_norm(y) + x.std(0),
    "softmax": lambda x, y: x.softmax(-1) + y.softmax(0) + x.logsumexp(-1, keepdim=True),
    "picks": lambda x, y: x.gather(1, y.argmax(1, keepdim=True)) + y.argmax(),
    "joins": lambda x, y: th.cat([x, y], 1)[:, 1::2] + th.stack([x, y]).sum(0) + th.stack([x[0, 0], y[0, 1]]).sum(),
    "literals": lambda x, y: (
        x.new_tensor([1.0]).add_(1) * x + th.zeros_like(x).add_(y.clone()) + x.new_zeros(x.shape).copy_(y)
    ),
    "dtypes": lambda x, y: (x.double() * 2).float() + y.detach().nan_to_num(0, 0, 0).long() / 2 + (x > 0) * 2,
    "draws": lambda x, y: (
        x + th.randn_like(x) + th.multinomial(y.detach().nan_to_num(0, 0, 0).softmax(-1), 1) + F.dropout(x)
    ),
    "shifts": lambda x, y: x * (y.detach().nan_to_num(0, 0, 0).abs().long() << 3 >> 1).float(),
    "sigmoids": lambda x, y: x.sigmoid() + th.fmin(y, y.new_ones(())),
    "sorts": lambda x, y: x + y.detach().sort().values + x.detach().sort(0).values + x.sort().values,
    "unread": lambda x, y: x + y.max(1, keepdim=True).values + y.min(0).indices + x.detach().max(0).values,
    "huber": lambda x, y: F.smooth_l1_loss(x * 2, y) * y + F.smooth_l1_loss(x, y, beta=0.5),
    "cubes": lambda x, y: (x[:, :2, None] * y[:, None]).mean(1) + (x[:, :, None] * y[:, None, :2]).sum(-1),
    "forbidden": lambda x, y: x + y.masked_fill(y > -1, -INF).logsumexp(1).clamp(min=-9)[:, None] + y.logsumexp(0),
    "chains": lambda x, y: x + th.addcmul(((y * 2 - 1).neg() / 3).exp().clamp(max=2), y, y),
    "lists": lambda x, y: x + th.stack(th._foreach_norm([x.detach(), y.detach().T])).sum(),
}


@pytest.fixture(autouse=True)
def _treat_this_file_as_library(monkeypatch):
    """The functions here stand for SB3's, whose operations the graph holds."""
    is_library_code = observer.is_library_code
    monkeypatch.setattr(observer, "is_library_code", lambda code: code.co_filename == __file__ or is_library_code(code))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(1, 2), (6, 2), (5, 7), (40, 3), (130, 70), (160, 70)])
def test_graph_launch_matches_eager_call(name, shape):
    assert_graph_matches_eager(FUNCTIONS[name], shape)


@pytest.mark.skipif(onednn_linear is None, reason="this torch has no oneDNN")
def test_onednn_products_match_torch(monkeypatch):
    monkeypatch.setattr(onednn, "_is_mkl_limited_to_avx2", lambda: True)
    monkeypatch.setattr(onednn, "onednn_linear", spy := mock.Mock(wraps=onednn_linear))
    assert_graph_matches_eager(
        lambda x, y: (F.linear(x, y, y[:, 0].clone()) / 16 @ y + x @ (x.T @ y / 16)) / 256, (200, 160)
    )
    assert spy.call_count >= 5 * 4


def test_graphs_share_scratch_memory_but_not_results():
    engine, dependencies = GraphCache(), GraphDependencies((build_tiny_model("PPO").policy,))
    functions = {"a": lambda x: (x.sin() + x.cos()).sin(), "b": lambda x: (x.cos() * x.sin()).cos()}
    for iteration in range(12):
        x = th.randn(5, 3)
        results = {
            name: engine.run(name, function, dependencies, ((x,), {}), None) for name, function in functions.items()
        }
        assert all(th.allclose(results[name], function(x), atol=1e-6) for name, function in functions.items()), (
            iteration
        )
    assert engine.functions["a"].launch_count == engine.functions["b"].launch_count == 3
    assert len(engine._pool) == 3
    engine.functions.clear()
    assert not engine._pool


def test_compiling_a_bulk_update_leaves_weights_unchanged():
    settings = {"policy_kwargs": {"net_arch": [512, 512]}, "learning_rate": 1e-5}
    fast, exact = (build_tiny_model("SAC", fast=fast, **settings).learn(40) for fast in (True, False))
    assert count_launches(fast, "update")
    assert th.allclose(flatten_weights(fast), flatten_weights(exact), atol=5e-6)


def assert_graph_matches_eager(forward, shape):
    def compute_with_gradient(*inputs):
        x, y = (tensor.detach().requires_grad_() for tensor in inputs)
        result = forward(x, y)
        return result.detach(), th.autograd.grad(result.sum(), x)[0]

    engine, dependencies = GraphCache(), GraphDependencies((build_tiny_model("PPO").policy,))
    for seed in range(14):
        inputs = tuple(th.randn((2, *shape), generator=th.Generator().manual_seed(seed)))
        if seed >= 12:
            inputs[0][0, 1] = NAN if seed == 12 else -INF
        th.manual_seed(seed)
        expected, stream = compute_with_gradient(*inputs), th.rand(1)
        th.manual_seed(seed)
        actual = engine.run("function", compute_with_gradient, dependencies, (inputs, {}), None)
        assert th.rand(1) == stream
        th.testing.assert_close(actual, expected, equal_nan=True, atol=1e-4, rtol=1e-4)
    assert engine.functions["function"].launch_count == 5, engine.functions["function"].mode


@pytest.mark.parametrize(
    "kernel", [lambda result, x: LOWERINGS["exp"](result, x), lambda *_: 1 / 0], ids=["wrong", "raises"]
)
def test_invalid_kernel_falls_back_to_eager_execution(kernel, monkeypatch, capsys):
    monkeypatch.setitem(LOWERINGS, "tanh", kernel)
    model = build_tiny_model("PPO", verbose=1).learn(128)
    assert (
        not count_launches(model, "update")
        and "the update runs eagerly, because its graph could not" in capsys.readouterr().out
    )
    assert th.allclose(
        flatten_weights(model), flatten_weights(build_tiny_model("PPO", fast=False).learn(128)), atol=1e-6
    )


def test_every_lowering_names_an_aten_operation():
    assert [name for name in LOWERINGS if not hasattr(th.ops.aten, name)] == []
