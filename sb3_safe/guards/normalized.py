"""SB3 stores normalized observations in the dtype of the raw ones, which corrupts those of an integer ``Box``."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_safe.compat.patching import Patches
from sb3_safe.core.trees import iterate_leaves, map_leaves
from sb3_safe.core.wrappers import get_normalized_labels
from sb3_safe.guards.base import Guard, TrainingContext


class NormalizedIntegerGuard(Guard):
    """Gives a rollout buffer a float dtype, and a replay buffer the terminal observation that the env returned.

    :ivar terminal_observations: The raw terminal observations of the last step, by env
    """

    def __init__(self) -> None:
        self.terminal_observations: dict[int, object] = {}
        self._labels: set[str] = set()

    def attach(self, context: TrainingContext, patches: Patches) -> None:
        self.terminal_observations = {}
        if context.env is None or context.buffer is None or not (labels := get_normalized_labels(context.env)):
            return
        normalizer = unwrap_vec_normalize(context.env)
        assert normalizer is not None
        # For an image, the space of VecNormalize itself is already of floats.
        space = (context.buffer if isinstance(context.buffer, RolloutBuffer) else normalizer.venv).observation_space
        leaves = iterate_leaves(space, "observation")
        self._labels = {label for label, leaf in leaves if label in labels and np.dtype(leaf.dtype).kind != "f"}
        if self._labels and isinstance(context.buffer, RolloutBuffer):
            # The buffer allocates each rollout's arrays from this space.
            patches.set(context.buffer, "observation_space", _replace_with_float_spaces(space, self._labels))
        elif self._labels:
            patches.wrap(normalizer.venv, "step_wait", self._step_and_record)

    def _step_and_record(
        self, step_wait: Callable[..., VecEnvStepReturn], *args: object, **kwargs: object
    ) -> VecEnvStepReturn:
        _, _, dones, infos = step = step_wait(*args, **kwargs)
        terminals = {index: infos[index].get("terminal_observation") for index in np.flatnonzero(dones).tolist()}
        self.terminal_observations = {
            index: map_leaves(np.array, each) for index, each in terminals.items() if each is not None
        }
        return step

    def restore_terminal_observations(self, next_observations: object, dones: np.ndarray) -> None:
        """Undo SB3's normalizing and unnormalizing of terminal observations, with a cast to integers after each.

        :param next_observations: The batch that is about to be stored. It is changed in place.
        :param dones: Which of its rows end an episode
        """
        for index, observation in self.terminal_observations.items():
            raw_leaves = dict(iterate_leaves(observation, "observation"))
            for label, batch in iterate_leaves(next_observations, "observation"):
                if label in self._labels and batch.dtype.kind != "f" and dones[index]:
                    batch[index] = raw_leaves[label]


def _replace_with_float_spaces(
    space: spaces.Space[object], labels: set[str], label: str = "observation"
) -> spaces.Space[object]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [
                (key, _replace_with_float_spaces(subspace, labels, f'{label}["{key}"]'))
                for key, subspace in space.items()
            ]
        )
    if label in labels and isinstance(space, spaces.Box):
        return spaces.Box(-np.inf, np.inf, space.shape, np.float32)
    return space
