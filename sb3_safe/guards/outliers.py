"""Tracks the scale of the outputs of a VecEnv, with which outliers are compared."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from sb3_safe.core.outliers import OutlierHistory, find_outliers
from sb3_safe.core.types import StateDict
from sb3_safe.core.values import OUTLIER_FACTOR, OUTLIER_FLOOR

# No absolute value below this has any effect on which later values are outliers.
NEGLIGIBLE_MAGNITUDE = OUTLIER_FLOOR / OUTLIER_FACTOR


class OutlierDetector:
    """Tracks the scale of one array in a VecEnv's outputs.

    :param space: The space of one env's row. No value within its finite bounds is an outlier.
    :param history: Decides whether outliers recur
    :ivar scale: An upper bound on the absolute values that have been accepted
    """

    def __init__(self, space: spaces.Space[object], history: OutlierHistory) -> None:
        self.history = history
        self.scale = 0.0
        self.shape = space.shape or ()
        self._peak = np.zeros(self.shape)
        self._space = space

    def find_outliers(self, batch: np.ndarray) -> np.ndarray:
        """Return a boolean array that marks the elements which are far above all that have been accepted.

        :param batch: One row per env
        """
        return find_outliers(batch, self._peak, self._space)

    def accept_rows(self, batch: np.ndarray) -> None:
        """Raise the peak of each element to include some valid rows.

        :param batch: The rows
        """
        if len(batch):
            self._peak = np.maximum(self._peak, np.abs(batch, dtype=np.float64).max(axis=0))
            self.scale = max(self.scale, float(self._peak.max()))

    def state_dict(self) -> StateDict:
        """Return the scale and the history, as built-in types and arrays."""
        return {"scale": self.scale, "peak": self._peak, "sightings": dict(self.history.episode_numbers)}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the scale and the history, unless they are those of an array of another shape.

        :param state: A result of :meth:`state_dict`
        """
        if np.shape(state["peak"]) == self.shape:
            self.scale, self._peak = state["scale"], state["peak"]
            self.history.episode_numbers.update(state["sightings"])
