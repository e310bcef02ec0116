"""The one private attribute of a model. It holds the guards, the engine and the update between training sessions."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_safe.algorithms.diagnostics import Diagnostics
from sb3_safe.algorithms.fast_path import Speedups
from sb3_safe.algorithms.routing import is_attribute_user_defined
from sb3_safe.algorithms.session import TrainingSession
from sb3_safe.algorithms.updates.base import Tools
from sb3_safe.algorithms.updates.choice import get_update_class
from sb3_safe.checkpoint.full_disk import FullDisk
from sb3_safe.checkpoint.origin import Origin
from sb3_safe.compat import torch_internals
from sb3_safe.compat.library_code import ImplementationCheck, get_sb3_parent
from sb3_safe.compat.patching import Patches
from sb3_safe.core.health import Health
from sb3_safe.core.types import StateDict
from sb3_safe.distributed.strategy import Strategy
from sb3_safe.engine.cache import GraphCache
from sb3_safe.engine.optimizers import apply_fused_step
from sb3_safe.guards import preflight
from sb3_safe.guards.acting import ActingGuard
from sb3_safe.guards.env import EnvGuard
from sb3_safe.guards.episodes import EpisodeLog
from sb3_safe.guards.evaluation import EvaluationGuard
from sb3_safe.guards.normalized import NormalizedIntegerGuard
from sb3_safe.guards.optimizer import GuardedOptimizer
from sb3_safe.guards.relabelling import RelabellingGuard
from sb3_safe.guards.replay import ReplayGuard, truncate_episodes
from sb3_safe.guards.rollout import RolloutGuard
from sb3_safe.guards.stopwatch import Stopwatch
from sb3_safe.guards.update import UpdateGuard
from sb3_safe.guards.weights import Weights, find_non_finite_tensor_names
from sb3_safe.rollout.policy_runner import PolicyRunner
from sb3_safe.rollout.predictor import Predictor

ATTRIBUTE = "_sb3_safe"


def get_runtime(model: BaseAlgorithm) -> Runtime:
    """Return a model's runtime. A copy of a model gets one of its own.

    :param model: An instance of one of the Safe classes, or a weak proxy of one
    """
    stored = getattr(model, ATTRIBUTE, None)
    if type(stored) is Runtime and (stored.get_model() is model or stored.model is model):
        return stored
    runtime = Runtime(model)
    setattr(model, ATTRIBUTE, runtime)
    if stored is not None:
        runtime.load_state_dict(stored.state_dict() if isinstance(stored, Runtime) else stored)
    return runtime


def derive_seed(seed: int, timestep: int, rank: int = 0) -> int:
    """Return a seed that differs for each rank and each point in the run, with room to add an env's index.

    :param seed: The model's seed
    :param timestep: The point in the run
    :param rank: The rank of this process
    """
    return int(np.random.SeedSequence([seed, timestep, rank]).generate_state(1)[0] >> 1)


class Runtime:
    """Joins a model's parts.

    :param model: The model
    :ivar model: A weak proxy, so that a dropped model is freed at once
    :ivar get_model: A weak reference, for code that needs the model itself
    :ivar session: The training session, while one is running
    :ivar env_guard: The guard of the env that was used last
    :ivar unrestored: The kinds of file, ``"zip"`` or ``"pkl"``, whose content a skipped ``learn`` could not restore
    :ivar has_user_kl_coef: Whether a subclass uses the attribute ``kl_coef`` for a purpose of its own
    """

    def __init__(self, model: BaseAlgorithm) -> None:
        proxy: Any = weakref.proxy(model)
        self.model, self.get_model = proxy, weakref.ref(model)
        self.get_timestep: Callable[[], int] = lambda: proxy.num_timesteps
        self.is_off_policy = isinstance(model, OffPolicyAlgorithm)
        if not isinstance(health := vars(model).get("health"), Health):
            health = vars(model)["health"] = Health()
        self.health: Health = health
        self.session: TrainingSession | None = None

        self.weights = Weights(partial(_get_torch_objects, proxy))
        self.optimizer = GuardedOptimizer(health)
        self.updates = UpdateGuard(
            health,
            self.weights,
            self.optimizer,
            self.get_timestep,
            lambda: get_runtime(proxy).update.on_weights_replaced(),
        )
        self.env_guard: EnvGuard | None = None
        self.acting = ActingGuard(health, self.updates, self.get_timestep)
        self.integers = NormalizedIntegerGuard()
        self.rollout, self.replay = RolloutGuard(health, self.get_timestep), ReplayGuard(health, self.integers)
        self.evaluation = EvaluationGuard(health, self.get_timestep)
        self.relabelling = RelabellingGuard(health, self.get_timestep)
        self.episodes = EpisodeLog(health, 100)
        self.diagnostics = Diagnostics(proxy, health)
        self.origin, self.disk = Origin(), FullDisk()
        self.unrestored: tuple[str, ...] = ()
        self.has_user_kl_coef = is_attribute_user_defined(type(model), "kl_coef")

        self.engine = GraphCache()
        self.speedups = Speedups(self.engine)
        self.stopwatch = Stopwatch(health, self.engine.iterate_remedies)
        self._predictor: Predictor | None = None
        self.tools = Tools(health, self.engine, self.optimizer, self.rollout, Strategy())
        self.update = get_update_class(type(model))(proxy, self.tools)
        self.updates.snapshot_every_train = self.update.has_long_updates
        self.is_sb3_train = ImplementationCheck(self.update.replaces, "train")
        self.is_sb3_collect_rollouts = ImplementationCheck(get_sb3_parent(type(model)), "collect_rollouts")

    def state_dict(self) -> StateDict:
        """Return what a copy of the model takes along."""
        own_state = {"exempt": self.weights.exempt, "origin": self.origin, "has_user_kl_coef": self.has_user_kl_coef}
        return {**self.update.state_dict(), **own_state}

    def load_state_dict(self, state: StateDict) -> None:
        """Take over the state of the runtime that this model was copied from.

        :param state: A result of :meth:`state_dict`
        """
        state = dict(state)
        self.weights.exempt, self.origin = state.pop("exempt"), copy.deepcopy(state.pop("origin"))
        self.has_user_kl_coef = state.pop("has_user_kl_coef", self.has_user_kl_coef)
        self.update.take_state(state)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (self.state_dict(),)

    def get_session(self) -> TrainingSession:
        """Return the running training session, or else a new one. The caller enters it."""
        return self.session or TrainingSession(self)

    @property
    def is_running(self) -> bool:
        """Whether a training session is running."""
        return self.session is not None

    @property
    def patches(self) -> Patches:
        """The patches that are undone at the end of the running session."""
        assert self.session is not None
        return self.session.patches

    def on_exit(self, action: Callable[[BaseException | None], None]) -> None:
        """Call a function at the very end of the running session.

        :param action: Gets the error that has ended the session, or None
        """
        assert self.session is not None
        self.session.on_exit(action)

    @property
    def strategy(self) -> Strategy:
        """Whether there is one process or many."""
        return self.tools.strategy

    def set_strategy(self, strategy: Strategy) -> None:
        """Change the strategy.

        :param strategy: The new one
        """
        self.tools.strategy = strategy
        self.optimizer.average, self.rollout.count_samples = strategy.average_gradients, strategy.count_samples
        self.engine.clear()

    def get_buffer(self) -> BaseBuffer:
        """Return the model's replay buffer or rollout buffer."""
        return self.model.replay_buffer if self.is_off_policy else self.model.rollout_buffer

    def get_predictor(self) -> Predictor:
        """Return the predictor of the model's current policy."""
        predictor, policy = self._predictor, self.model.policy
        if predictor is None or predictor.runner.policy is not policy:
            predictor = self._predictor = Predictor(
                PolicyRunner(policy, self.engine, self.health), self.model.__class__
            )
        return predictor

    def get_runner(self) -> PolicyRunner:
        """Return the runner of the model's current policy."""
        return self.get_predictor().runner

    def adopt_settings(self) -> None:
        """Validate and apply the model's ``on_fault``, ``ignore_faults``, ``fast`` and ``verbose``."""
        model = self.model
        self.health.configure(model.on_fault, model.ignore_faults)
        model.ignore_faults = self.health.ignored
        if not isinstance(model.fast, (bool, np.bool_)):
            raise ValueError(f"fast must be True or False, not {model.fast!r}.")
        if model.fast and torch_internals.MISSING:
            self.health.warn_once(
                "torch",
                f"torch {th.__version__} lacks {', '.join(torch_internals.MISSING)}, so the fast path is off. "
                "Training continues at SB3's speed. Upgrade sb3_safe, or use an earlier torch.",
            )
        self.engine.enabled = bool(model.fast) and not torch_internals.MISSING
        self.engine.verbose = getattr(model, "verbose", 0) if model.fast else 0
        self.optimizer.fused_step = apply_fused_step if self.engine.enabled else None

    def setup_model(self, build: Callable[[], None]) -> None:
        """Check the settings and build the policy. ``load`` comes this way too, with settings from the zip.

        :param build: SB3's ``_setup_model``
        """
        self.adopt_settings()
        preflight.check_hyperparameters(self.model.__class__, vars(self.model))
        self.update.take_state(vars(self.model))
        build()
        self.weights.exempt = find_non_finite_tensor_names(self.model.policy)
        self.diagnostics.after_setup_model()

    def check_ready(self) -> None:
        """Raise an error for a model whose training can only end in NaN."""
        model = self.model
        preflight.check_hyperparameters(model.__class__, vars(model))
        preflight.check_action_bounds(model.action_space, self.is_off_policy, model.policy.squash_output)
        preflight.check_normalization(model._vec_normalize_env)
        self.updates.refuse_invalid_weights("Load or build a finite model, and check policy_kwargs.")

    def abandon_episodes(self) -> None:
        """Make the next ``learn`` start from a reset."""
        if self.env_guard is not None:
            self.env_guard.abandon_episodes()
        self.model._last_obs = None
        if self.is_off_policy:
            truncate_episodes(self.model.replay_buffer, range(self.model.n_envs))


def _get_torch_objects(model: BaseAlgorithm) -> dict[str, object]:
    """Return the model's modules, optimizers and lone tensors by name."""
    objects = {}
    for names in model._get_torch_save_params():
        for name in names:
            # A subclass may create it only after super().__init__() has returned.
            with suppress(AttributeError):
                objects[name] = torch_internals.unwrap_compiled(attrgetter(name)(model))
    return objects
