"""Names for types that several subpackages share."""

from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

# Observations and actions are whatever the user's spaces hold.
Env = gym.Env[Any, Any]
Info = dict[str, Any]
EnvStep = tuple[object, SupportsFloat, bool, bool, Info]
# What ``state_dict`` returns, as in torch.
StateDict = dict[str, Any]
# A named tuple of tensors, whose fields depend on the buffer.
Batch = Any
# Minibatches, each with its samples' indices.
Batches = Iterator[tuple[Batch, np.ndarray]]
