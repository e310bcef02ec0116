"""The mock device cannot be unregistered from torch, so its tests run in other processes."""

import pytest
from torch.utils import backend_registration

from tests.distributed.test_ranks import run_ranks
from tests.helpers import ROOT
from tests.processes import run_forked_python

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot host a device that is written in Python",
)


def test_mock_device_cases_pass():
    assert " passed" in run_forked_python("-m", "pytest", "-q", "--tb=short", ROOT / "tests/accelerator/cases.py")


def test_adam_step_counter_is_on_the_same_device_on_every_rank():
    assert run_ranks(2, "-m", "tests.accelerator.two_ranks").count("is done.") == 2
