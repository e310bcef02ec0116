"""The training session: what is set up for one ``learn``, and what happens around each rollout and update."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from operator import contains, is_
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from stable_baselines3.common.buffers import BaseBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.checkpoint.atomic import save_atomically
from sb3_safe.compat.library_code import format_source_location, is_defined_in, is_unmodified
from sb3_safe.compat.patching import Patches
from sb3_safe.compat.torch_internals import distribution_validation_disabled
from sb3_safe.core.callbacks import walk_callbacks
from sb3_safe.core.episodes import AUTORESET_KEY
from sb3_safe.core.health import NumericalError
from sb3_safe.core.methods import get_bound_function
from sb3_safe.envs.gymnasium_vec_env import GymnasiumVecEnv
from sb3_safe.guards.base import TrainingContext
from sb3_safe.guards.env import EnvGuard
from sb3_safe.guards.env_recovery import FaultReporter
from sb3_safe.guards.interception import Interception, report_backward_passes
from sb3_safe.guards.logs import patch_logger
from sb3_safe.guards.precision import patch_buffer_precision
from sb3_safe.normalization.protection import NormalizerProtection
from sb3_safe.rollout.collector import RolloutCollector

if TYPE_CHECKING:
    from sb3_safe.algorithms.runtime import Runtime

T = TypeVar("T")
Installer = Callable[[TrainingContext, Patches], None]
# The functions that enter the session. An attribute would not do as a mark, since functools.wraps copies it.
ENTRY_POINTS: weakref.WeakSet[object] = weakref.WeakSet()


class TrainingSession:
    """A re-entrant context manager. It lasts from the outermost ``learn``, ``collect_rollouts`` or ``train``.

    :param runtime: The model's runtime
    :ivar patches: Those of the callbacks and the strategy. They are undone at the end of the session.
    :ivar context: The objects that the guards are attached to
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._model = runtime, runtime.model
        self.patches, self._guard_patches, self._exit_stack = Patches(), Patches(), ExitStack()
        self.context: TrainingContext | None = None
        self._are_patches_intact: Callable[[], bool] = bool
        self._normalizer_protection: NormalizerProtection | None = None
        self._depth = 0
        # An override that calls super() passes through the session twice, and only the outer call is guarded.
        self._is_learning = self._is_collecting = self._is_training = self._has_used_collector = False

    def _get_patch_table(self) -> dict[str, Installer]:
        """Return every patch that the guards and speedups keep in place, with the function that installs it."""
        runtime = self._runtime
        return {
            # Always. The validator must sit beneath VecNormalize, and callbacks dump the log too.
            "VecEnv: reset, step_wait, step_async, env_method": self._attach_env_guard,
            "Logger: dump": partial(patch_logger, runtime.health),
            # If the run has the object, and for a speedup only while the method is SB3's own.
            "EvalCallback: _on_step, _log_success_callback, and its VecEnv as above": self._attach_evaluation_guard,
            "HerReplayBuffer: _get_virtual_samples": runtime.relabelling.attach,
            "policy, VecNormalize, VecFrameStack: faster forms of their methods": self._attach_speedups,
            # For an integer Box under VecNormalize, and for a device without float64.
            "RolloutBuffer: observation_space, or the VecEnv beneath VecNormalize: step_wait": runtime.integers.attach,
            "buffer: to_torch": patch_buffer_precision,
            # For user-defined code that takes the place of our overrides.
            "ReplayBuffer: add": self._guard_user_defined_loop,
            "model: collect_rollouts, train": self._guard_assigned_methods,
        }

    def __enter__(self) -> TrainingSession:
        if self._depth == 0:
            runtime = self._runtime
            runtime.adopt_settings()
            runtime.updates.take_snapshot()
            runtime.stopwatch.start()
            runtime.session = self
        self._depth += 1
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._depth -= 1
        if self._depth:
            return
        runtime = self._runtime
        try:
            if isinstance(error, NumericalError) and runtime.env_guard and runtime.env_guard.is_interrupted:
                runtime.abandon_episodes()
        finally:
            runtime.session = None
            runtime.diagnostics.close()
            self._guard_patches.undo()
            for guard in filter(None, (runtime.env_guard, runtime.rollout, runtime.evaluation)):
                guard.detach()  # type: ignore[attr-defined]
            self.patches.undo()
            # A checkpoint on exit may still roll back to the snapshot.
            try:
                self._exit_stack.__exit__(error_type, error, traceback)
            finally:
                runtime.weights.free_snapshot()

    def on_exit(self, action: Callable[[BaseException | None], None]) -> None:
        """Call a function at the very end of the session. Later ones are called first.

        :param action: Gets the error that has ended the session, or None
        """
        self._exit_stack.push(lambda _, error, __: action(error))

    def learn(self, learn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Check the model, call ``learn``, and leave the model finite.

        :param learn: SB3's method, or an override of ours
        """
        if self._is_learning:
            return learn(*args, **kwargs)
        runtime, model = self._runtime, self._model
        runtime.unrestored = ()
        runtime.check_ready()
        runtime.replay.check(getattr(model, "replay_buffer", None))
        self._is_learning = True
        try:
            result = learn(*args, **kwargs)
        except Exception as error:
            runtime.diagnostics.explain_error(error)
            raise
        finally:
            self._is_learning = False
            runtime.updates.roll_back_if_invalid()
        runtime.replay.mark_valid(getattr(model, "replay_buffer", None))
        runtime.origin.check_reward_scale(model.env)
        runtime.diagnostics.after_learn()
        return result

    def start_learning(self, root: BaseCallback, end_timestep: int, reset_num_timesteps: bool) -> int:
        """Connect the callbacks and the logger that ``_setup_learn`` has made, and return the final timestep.

        :param root: The root callback
        :param end_timestep: The final timestep. ``AutoResumeCallback`` may change it.
        :param reset_num_timesteps: The argument of ``learn``
        """
        runtime, model, callbacks = self._runtime, self._model, list(walk_callbacks(root))
        runtime.weights.timestep = model.num_timesteps
        self.on_exit(lambda _: runtime.disk.detach())
        runtime.disk.attach(self.patches, model.logger, callbacks, model.env)
        self.attach(model.env, callback=root)
        if self._normalizer_protection:
            self._normalizer_protection.sync_evaluations(root)
        for callback in callbacks:
            if isinstance(callback, ProgressBarCallback):
                self.on_exit(partial(_close_progress_bar, callback))
            if isinstance(callback, StopTrainingOnMaxEpisodes) and isinstance(model.env.unwrapped, GymnasiumVecEnv):
                self.patches.wrap(callback, "_on_step", partial(_exclude_autoreset_steps, callback))
            if hasattr(callback, "join_run"):
                end_timestep = callback.join_run(runtime, root, end_timestep, reset_num_timesteps)
            if getattr(callback, "save_vecnormalize", False) and (normalizer := model._vec_normalize_env) is not None:
                self.patches.wrap(normalizer, "save", partial(save_atomically, normalizer))
        runtime.diagnostics.before_learn(end_timestep, root, reset_num_timesteps)
        return end_timestep

    def collect_rollouts(self, collect: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Attach the guards to the env and the buffer among the arguments, and collect a rollout on every rank.

        :param collect: Our collector, SB3's method, or an override of ours
        """
        runtime, model = self._runtime, self._model
        env, buffer = args[0] if args else kwargs.get("env"), kwargs.get("replay_buffer")
        if buffer is None:
            buffer = next((each for each in (*args[2:], *kwargs.values()) if isinstance(each, BaseBuffer)), None)
        self.attach(env if env is model.env or isinstance(env, VecEnv) else None, buffer)
        runtime.rollout.start_rollout()
        if runtime.env_guard:
            runtime.env_guard.outermost.pop_dropped_mask()
        if self._is_collecting:
            return collect(*args, **kwargs)

        is_past_warmup = runtime.is_off_policy and model.num_timesteps > model.learning_starts
        has_buffer = is_past_warmup and isinstance(model.replay_buffer, BaseBuffer)
        runtime.origin.on_rollout_start(model.env, model.replay_buffer if has_buffer else None)
        runtime.evaluation.warn_if_training_env_was_used()
        if self._normalizer_protection:
            self._normalizer_protection.refresh_statistics()
        self._is_collecting, self._has_used_collector = True, False
        try:
            result = runtime.strategy.collect_rollout(partial(collect, *args, **kwargs))
        finally:
            self._is_collecting = False
        if not (runtime.is_off_policy or self._has_used_collector):
            runtime.engine.report_mode(
                "acting",
                "runs eagerly, because collect_rollouts or one of its helpers is not SB3's own",
                "Let it call SB3's collect_rollouts, or move its code into a callback.",
            )
        return result

    def run_collector(self, model: Any, parent_collect: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        """Collect an on-policy rollout: with our collector if the parent's method is SB3's, and else by calling it.

        :param model: The model itself, which callbacks find in their ``locals``
        :param parent_collect: The ``collect_rollouts`` of the model's parent class
        """
        runtime = self._runtime
        assert runtime.env_guard is not None
        validator = runtime.env_guard.outermost
        if not runtime.is_sb3_collect_rollouts(get_bound_function(parent_collect, model)):
            validator.recovery.on_drop = runtime.rollout.drop_current_step
            return parent_collect(*args, **kwargs)
        self._has_used_collector = True
        guards = runtime.acting, runtime.rollout, runtime.updates
        seconds, is_sampling = runtime.stopwatch.seconds, runtime.diagnostics.is_sampling
        collector = RolloutCollector(
            model, runtime.get_runner, validator, *guards, runtime.health, seconds, is_sampling
        )
        return collector.collect(*args, **kwargs)

    def train(self, train: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Check the data, call ``train``, and check the weights.

        :param train: :meth:`run_update` or :meth:`run_intercepted`, bound to a method
        """
        if self._is_training:
            return train(*args, **kwargs)
        runtime, start_time = self._runtime, perf_counter()
        self.attach()
        runtime.evaluation.warn_if_training_env_was_used()
        if not (runtime.rollout.before_train() and self._has_replay_data() and runtime.updates.before_train()):
            return None
        self._is_training = True
        try:
            with distribution_validation_disabled:
                result = train(*args, **kwargs)
        finally:
            self._is_training = False
        runtime.strategy.finish_update()
        runtime.rollout.after_train()
        runtime.updates.after_train()
        runtime.stopwatch.add_update(start_time)
        runtime.diagnostics.after_train(runtime.env_guard.reward_scale if runtime.env_guard else None)
        return result

    def _has_replay_data(self) -> bool:
        """Every step so far may have been dropped."""
        assert self.context is not None
        buffer = self.context.buffer
        return not (self._runtime.replay.has_skipped_rows and isinstance(buffer, BaseBuffer) and buffer.size() == 0)

    def run_update(self, parent_train: Any, /, *args: object, **kwargs: object) -> None:
        """Do what the parent class's ``train`` would: with our update if it is SB3's own, and else by calling it.

        :param parent_train: That method
        """
        runtime = self._runtime
        if not runtime.is_sb3_train(get_bound_function(parent_train, runtime.get_model())):
            self.run_intercepted(parent_train, *args, **kwargs)
        elif reason := runtime.update.get_unsupported_reason():
            self.run_intercepted(parent_train, *args, **kwargs)
            runtime.engine.report_mode("the update", f"runs eagerly and unguarded, because {reason}")
        else:
            # Our update does its own filtering and guarding, also when an override has called it.
            with report_backward_passes(None):
                runtime.update.run(runtime.get_buffer(), *args, **kwargs)

    def run_intercepted(self, train: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Call a user-defined ``train``, with its optimizers guarded and dropped samples kept from it.

        :param train: The bound method
        """
        runtime = self._runtime
        assert self.context is not None
        is_sb3_train = runtime.is_sb3_train(get_bound_function(train, runtime.get_model()))
        interception = Interception(runtime.optimizer, runtime.weights.get_optimizers(), runtime.health.strict)
        result = interception.run(
            partial(train, *args, **kwargs), self.context.buffer, runtime.rollout.samples.get_kept_mask()
        )
        if interception.has_stepped and not is_sb3_train:
            location = format_source_location(getattr(train, "__func__", train))
            runtime.engine.report_mode(
                "the update",
                f"runs eagerly, because train{location} or one of its helpers is not SB3's own",
                "Let it call SB3's train, or move its code into a callback.",
            )
        return result

    def attach(
        self, env: VecEnv | None = None, buffer: BaseBuffer | None = None, callback: BaseCallback | None = None
    ) -> None:
        """Install the patches, unless they are intact and the user has replaced none of the objects.

        :param env: The training env. By default it is the previous one, or else the model's.
        :param buffer: The buffer. By default it is the model's.
        :param callback: The root callback. By default it is the previous one.
        """
        runtime, model, previous = self._runtime, self._model, self.context
        if env is None:
            env = previous.env if previous else model.env
        if callback is None and previous:
            callback = previous.callback
        objects = (
            model.policy,
            env,
            runtime.get_buffer() if buffer is None else buffer,
            vars(model).get("_logger"),
            callback,
        )
        if previous and all(map(is_, objects, previous)) and self._are_patches_intact():
            return
        context = self.context = TrainingContext(*objects)
        self._guard_patches.undo()
        if previous and previous.policy is not context.policy:
            runtime.updates.take_snapshot()
        if env is not None and not (previous and previous.env is env):
            protection = NormalizerProtection(env, runtime.health.ignored)
            self._normalizer_protection = self._exit_stack.enter_context(protection)
        for guard in (runtime.rollout, runtime.updates):
            guard.attach(context, self._guard_patches)
        for install in self._get_patch_table().values():
            install(context, self._guard_patches)
        self._are_patches_intact = self._guard_patches.mark()
        self._report_unguarded_buffer(context.buffer)

    def _attach_env_guard(self, context: TrainingContext, patches: Patches) -> None:
        runtime = self._runtime
        if context.env is None:
            return
        if runtime.env_guard is None or runtime.env_guard.env is not context.env:
            if runtime.env_guard:
                runtime.env_guard.detach()
            runtime.env_guard = EnvGuard(context.env, FaultReporter(runtime.health), runtime.get_timestep)
        guard = runtime.env_guard
        guard.attach(patches, copies_all_infos=bool(getattr(context.buffer, "copy_info_dict", False)))
        guard.outermost.seconds = runtime.stopwatch.seconds
        guard.innermost.on_reset = partial(runtime.evaluation.record_training_reset, guard.innermost.checker.counters)

    def _attach_evaluation_guard(self, context: TrainingContext, patches: Patches) -> None:
        if context.callback is not None and self._runtime.env_guard is not None:
            self._runtime.evaluation.attach(context.callback, self._runtime.env_guard, patches)

    def _attach_speedups(self, context: TrainingContext, patches: Patches) -> None:
        self._runtime.speedups.attach(context, self._runtime.get_runner(), patches)

    def _guard_user_defined_loop(self, context: TrainingContext, patches: Patches) -> None:
        """Our collector and ``_store_transition`` ask for the dropped mask. Other code needs a hook on the buffer."""
        runtime = self._runtime
        if runtime.env_guard is None or context.buffer is None or not _has_user_defined_loop(runtime.get_model()):
            return
        if runtime.is_off_policy:
            runtime.replay.patch_add(context.buffer, runtime.env_guard.outermost, patches)
        else:
            runtime.env_guard.outermost.recovery.on_drop = runtime.rollout.drop_current_step

    def _guard_assigned_methods(self, _: TrainingContext, patches: Patches) -> None:
        """Guard a method that the user has assigned to the model or its class after the class was defined."""
        model = self._runtime.get_model()
        for name, wrapper in (("collect_rollouts", self.collect_rollouts), ("train", self.train_with_override)):
            if get_bound_function(getattr(model, name), model) not in ENTRY_POINTS:
                patches.wrap(model, name, wrapper)

    def train_with_override(self, train: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """As :meth:`train`, for an override of our method, which may take optimizer steps of its own.

        :param train: The bound override
        """
        return self.train(self.run_intercepted, train, *args, **kwargs)

    def _report_unguarded_buffer(self, buffer: object) -> None:
        expected_class = BaseBuffer if self._runtime.is_off_policy else RolloutBuffer
        if buffer is None or isinstance(buffer, expected_class) or self._model.verbose < 1:
            return
        if self._runtime.health.mark_reported("unguarded buffer"):
            print(f"sb3_safe: {type(buffer).__name__} runs as in SB3, unguarded: it is no {expected_class.__name__}.")


def _has_user_defined_loop(model: object) -> bool:
    classes = [cls for cls in type(model).__mro__ if not is_defined_in(cls, ("sb3_safe",))]
    return any(
        name in vars(model) or not all(is_unmodified(vars(cls).get(name)) for cls in classes)
        for name in ("learn", "collect_rollouts", "_store_transition")
    )


def _exclude_autoreset_steps(callback: StopTrainingOnMaxEpisodes, on_step: Callable[[], bool]) -> bool:
    """The callback counts every ``done``, and an autoreset step is not an episode."""
    callback.n_episodes -= sum(map(contains, callback.locals.get("infos", ()), repeat(AUTORESET_KEY)))
    return on_step()


def _close_progress_bar(callback: ProgressBarCallback, error: BaseException | None) -> None:
    """SB3 closes it in ``on_training_end``, which an error skips. An open bar keeps redirecting stdout."""
    if error is not None and hasattr(callback, "pbar"):
        callback.pbar.close()
