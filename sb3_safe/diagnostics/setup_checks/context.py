"""What a set-up check may read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.diagnostics.setup_checks.records import FaultSteps, InitialSamples, ScheduleHistory


@dataclass
class ModelRecord:
    """What has been observed of one model. It outlasts a call of ``learn``, and does not refer to the model.

    :ivar assigned_settings: For each setting that SB3 copies once, its value and that of the copy at that time
    :ivar erased_layers: A checksum, by name, of each pretrained layer that ``ortho_init`` has overwritten
    :ivar has_masked_actions: Whether a mask has excluded an action in training. None before any training.
    :ivar unmasked_call_count: The consecutive calls of ``predict`` without ``action_masks``
    :ivar stateless_call_count: The consecutive calls of ``predict`` without ``state``
    """

    samples: InitialSamples | None = None
    fault_steps: FaultSteps = field(default_factory=FaultSteps)
    schedules: ScheduleHistory = field(default_factory=ScheduleHistory)
    assigned_settings: dict[str, tuple[object, object]] = field(default_factory=dict)
    erased_layers: dict[str, float] = field(default_factory=dict)
    has_masked_actions: bool | None = None
    unmasked_call_count: int = 0
    stateless_call_count: int = 0


@dataclass
class LearnCall:
    """One call of ``learn``.

    :ivar attributes: The model's current attributes
    :ivar end_timestep: The value of ``num_timesteps`` at which the call ends
    :ivar none_callback: The first callback whose ``_on_step`` has returned None
    :ivar last_infos: The infos of the last env step
    """

    attributes: Mapping[str, Any]
    record: ModelRecord
    callback: BaseCallback
    start_timestep: int
    end_timestep: int
    reset_num_timesteps: bool
    none_callback: BaseCallback | None = None
    last_infos: list[dict[str, Any]] = field(default_factory=list)

    @property
    def env(self) -> VecEnv:
        """The training env."""
        return self.attributes["env"]

    @property
    def policy(self) -> BasePolicy:
        """The model's policy."""
        return self.attributes["policy"]

    @property
    def is_off_policy(self) -> bool:
        """Whether the algorithm trains on a replay buffer."""
        return "learning_starts" in self.attributes

    @property
    def samples(self) -> InitialSamples:
        """The statistics of the first steps in the training env."""
        assert self.record.samples is not None
        return self.record.samples
