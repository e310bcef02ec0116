"""Installs the faster forms of SB3's helper methods for a training session."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from sb3_safe.compat.patching import Patches, Replacement
from sb3_safe.compat.supported_modules import CONVOLUTIONAL, ROWWISE, contains_only
from sb3_safe.engine.cache import GraphCache
from sb3_safe.engine.eager_nodes import call_eagerly
from sb3_safe.guards.base import TrainingContext
from sb3_safe.rollout.policy_runner import PolicyRunner
from sb3_safe.speedups.copies import iterate_frame_stack_replacements
from sb3_safe.speedups.images import Images
from sb3_safe.speedups.normalize import iterate_normalizer_replacements
from sb3_safe.speedups.renorm import iterate_renorm_replacements


class Speedups:
    """With ``fast=False`` only those remain that change no result.

    :param engine: Tells whether the fast path is enabled
    """

    def __init__(self, engine: GraphCache) -> None:
        self._engine = engine
        self._images = Images(partial(contains_only, classes=ROWWISE | CONVOLUTIONAL), call_eagerly)

    def attach(self, context: TrainingContext, runner: PolicyRunner, patches: Patches) -> None:
        """Patch the policy and the env's wrappers.

        :param context: Has the policy and the env
        :param runner: The runner of that policy
        :param patches: Receives the patches
        """
        for replacement in self._iterate_replacements(context, runner):
            patches.replace_unmodified(*replacement)
        runner.patch_recurrence(patches)

    def _iterate_replacements(self, context: TrainingContext, runner: PolicyRunner) -> Iterator[Replacement]:
        if context.env is not None:
            yield from iterate_frame_stack_replacements(context.env)
            yield from iterate_normalizer_replacements(context.env)
        if runner.mode_switch is not None:
            yield context.policy, "set_training_mode", runner.mode_switch
        if self._engine.enabled and runner.is_sb3_policy:
            yield from self._images.iterate_replacements(context.policy)
            yield from iterate_renorm_replacements(context.policy)
