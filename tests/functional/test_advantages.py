import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_safe import NumericalError, normalize_advantages
from tests.helpers import INF, NAN


def test_ordinary_input_matches_sb3_bit_for_bit():
    advantages = th.randn(64, generator=th.Generator().manual_seed(0))
    assert th.equal(normalize_advantages(advantages), (advantages - advantages.mean()) / (advantages.std() + 1e-8))


@pytest.mark.parametrize("invalid_value", [NAN, INF, -INF])
@pytest.mark.parametrize("size", [1, 5])
def test_non_finite_value_is_named_in_the_error(invalid_value, size):
    advantages = th.ones(size)
    advantages[-1] = invalid_value
    with pytest.raises(NumericalError, match=rf"advantages\[{size - 1}\] is {invalid_value}"):
        normalize_advantages(advantages)


@given(st.floats(width=32, allow_nan=False, allow_infinity=False), st.integers(2, 300))
def test_constant_input_gives_zeros(value, size):
    assert not normalize_advantages(th.full((size,), value)).any()


def test_single_element_is_returned_unchanged():
    assert normalize_advantages(th.tensor([3.0])).tolist() == [3.0]


@pytest.mark.parametrize(
    ("size", "dtype"), [(1e25, th.float32), (3e38, th.float32), (1e300, th.float64), (6e4, th.half)]
)
def test_large_input_does_not_overflow(size, dtype):
    unit_values = th.tensor([1.0, 1.0, 0.5, -1.0], dtype=dtype)
    result = normalize_advantages(unit_values * size)
    assert result.dtype == dtype
    assert th.allclose(result, normalize_advantages(unit_values), atol=2e-3)


def test_min_std_applies_only_to_a_smaller_std():
    assert normalize_advantages(th.tensor([-0.01, 0.01]), min_std=1.0).tolist() == pytest.approx([-0.01, 0.01])
    assert normalize_advantages(th.tensor([-9.0, 0.0, 9.0]), min_std=1.0).tolist() == pytest.approx([-1, 0, 1])
