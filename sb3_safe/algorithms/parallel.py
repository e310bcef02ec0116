"""The synchronization of data-parallel PPO outside the gradient steps."""

from __future__ import annotations

import copy
import hashlib
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, ProgressBarCallback
from stable_baselines3.common.logger import Logger

from sb3_safe.algorithms.runtime import derive_seed, get_runtime
from sb3_safe.core.callbacks import walk_callbacks
from sb3_safe.core.episodes import get_stop_reason
from sb3_safe.core.health import ENV_KINDS
from sb3_safe.core.trees import iterate_named_leaves
from sb3_safe.core.types import Info
from sb3_safe.core.values import iterate_running_statistics
from sb3_safe.distributed.ranks import Ranks
from sb3_safe.distributed.statistics import Moments, merge_moments
from sb3_safe.distributed.strategy import DataParallel
from sb3_safe.engine.eager_nodes import call_eagerly
from sb3_safe.guards.preflight import list_hyperparameter_names

# The timestep at which an episode ended, and its entry for each buffer of recent episodes.
Episode = tuple[int, tuple[object, ...]]
_SCALAR_TYPES = (bool, int, float, str, type(None))


class ParallelPPO(DataParallel):
    """Keeps the weights, the timestep count, the running statistics and the logs consistent across ranks.

    :param model: A weak proxy
    :ivar seeded: Whether this rank's envs have a seed of their own
    """

    def __init__(self, model: PPO) -> None:
        super().__init__(call_eagerly)
        self._model = model
        self.seeded = self._ran_parallel_update = False
        self._base_moments: dict[str, Moments] = {}
        self._episodes: list[Episode] = []

    @property
    def ranks(self) -> Ranks:
        return Ranks.join(getattr(self._model, "rank_timeout", None))

    def synchronize_model(self) -> None:
        """Check that all ranks have equal settings, load rank 0's state, and derive a seed for each rank."""
        model, ranks = self._model, self.ranks
        _require_equal(ranks.all_gather(self._get_settings()))
        # Loading optimizer state invalidates all captured graphs, so skip it if the ranks are already identical.
        are_identical = len(set(ranks.all_gather(_hash_parameters(model.get_parameters())))) == 1

        def serialize_state() -> tuple[bytes, int, int]:
            th.save(None if are_identical else model.get_parameters(), file := io.BytesIO())
            unseeded = model.seed is None and not self.seeded
            return file.getvalue(), model.num_timesteps, np.random.randint(2**31) if unseeded else model.seed or 0

        state, model.num_timesteps, seed = ranks.broadcast_result(serialize_state)
        if not are_identical:
            # Also on rank 0, so that the optimizer's step counts are on the same device on all ranks.
            model.set_parameters(th.load(io.BytesIO(state), map_location="cpu", weights_only=True))
        if ranks.rank and not self.seeded:
            model.set_random_seed(derive_seed(seed, model.num_timesteps, ranks.rank))
            model._last_obs = None
        self.seeded = True

    def _get_settings(self) -> dict[str, object]:
        """Return what must be equal on all ranks. Of the hyperparameters, only scalars are compared."""
        model = self._model
        names = {*list_hyperparameter_names(model.__class__), "on_fault", "fast"}
        names -= {"verbose", "tensorboard_log", "seed"}
        settings: dict[str, object] = {
            name: value if isinstance(value, _SCALAR_TYPES) else "..."
            for name, value in vars(model).items()
            if name in names
        }
        shapes = [tuple(parameter.shape) for parameter in model.policy.parameters() if parameter.requires_grad]
        return settings | {
            "n_envs": model.n_envs,
            "the shapes of the trained weights": shapes,
            "VecNormalize": model.get_vec_normalize_env() is not None,
            "device": model.policy.device.type,
        }

    def setup_learn(
        self,
        setup: Callable[[bool], tuple[int, BaseCallback]],
        total_timesteps: int,
        reset_num_timesteps: bool,
        progress_bar: bool,
    ) -> tuple[int, BaseCallback]:
        """Call ``setup(progress_bar)``, and disable the writing of logs and files on all ranks but rank 0."""
        model, ranks, runtime = self._model, self.ranks, get_runtime(self._model)
        runtime.on_exit(ranks.abort_on_error)
        arguments = {"total_timesteps": total_timesteps, "reset_num_timesteps": reset_num_timesteps}
        _require_equal(ranks.all_gather(arguments))
        self.synchronize_model()
        runtime.health.rank, patches = ranks.rank, runtime.patches
        if ranks.rank:
            if not model._custom_logger:
                model.set_logger(Logger(None, []))
            patches.set(model.logger, "output_formats", [])
        self._set_moments(ranks.broadcast_result(self._get_moments))
        start_timestep = 0 if reset_num_timesteps else model.num_timesteps
        end_timestep, root = setup(progress_bar and ranks.rank == 0)
        if model.num_timesteps != start_timestep:
            # A checkpoint has been restored.
            self._set_moments(ranks.broadcast_result(self._get_moments))
        if ranks.rank:
            for callback in walk_callbacks(root):
                for name, value in _get_silent_settings(callback).items():
                    patches.set(callback, name, value)
        counter = _RemoteTimestepCounter(root, ranks.size)
        # Its locals hold itself and the model in a cycle.
        runtime.on_exit(lambda _: setattr(counter, "locals", {}))
        return end_timestep, counter

    def _get_moments(self) -> dict[str, Moments]:
        statistics = iterate_running_statistics(self._model.get_vec_normalize_env())
        return {label: copy.deepcopy((moments.mean, moments.var, moments.count)) for label, moments in statistics}

    def _set_moments(self, moments: dict[str, Moments]) -> None:
        self._base_moments = moments
        for label, target in iterate_running_statistics(self._model.get_vec_normalize_env()):
            target.mean, target.var, target.count = copy.deepcopy(moments[label])

    def record_episode(self, info: Info) -> None:
        entries = info.get("episode"), info.get("is_success"), get_stop_reason(info)
        self._episodes.append((self._model.num_timesteps, entries))

    def collect_rollout(self, collect: Callable[[], object]) -> bool:
        """Collect on every rank, and return whether training continues on all of them."""
        model, runtime, rank = self._model, get_runtime(self._model), self.ranks.rank
        logs = [model.ep_info_buffer, model.ep_success_buffer, runtime.episodes.reasons]
        previous_entries, self._episodes = [list(log or ()) for log in logs], []

        def collect_and_report() -> dict[str, Any]:
            continue_training = collect()
            values = model.logger.name_to_value
            return {
                "continue_training": continue_training,
                "timesteps": model.num_timesteps,
                "episodes": self._episodes,
                "moments": self._get_moments(),
                "faults": Counter({kind: count for kind, count in runtime.health.counts.items() if kind in ENV_KINDS}),
                "rates": {key: values[key] for key in values if key.startswith("filter/") and key.endswith("_rate")},
            }

        reports = self.ranks.gather_results(collect_and_report)
        all_episodes = sorted((episode for each in reports for episode in each["episodes"]), key=lambda item: item[0])
        for index, log in enumerate(logs):
            assert log is not None
            log.clear()
            log.extend(previous_entries[index])
            log.extend(entries[index] for _, entries in all_episodes if entries[index] is not None)
        branches = [each["moments"] for each in reports]
        if any(branch[label][2] != base[2] for branch in branches for label, base in self._base_moments.items()):
            self._set_moments(
                {label: merge_moments(base, [b[label] for b in branches]) for label, base in self._base_moments.items()}
            )
        runtime.health.remote_counts = sum((each["faults"] for each in reports if each is not reports[rank]), Counter())
        runtime.episodes.evict_stale_entries(model.ep_info_buffer, model.ep_success_buffer)
        for key in reports[rank]["rates"]:
            rates = [rate for each in reports if (rate := each["rates"].get(key)) is not None]
            model.logger.record(key, sum(rates) / len(rates) if rates else None)
        model.num_timesteps = min(each["timesteps"] for each in reports)
        return all(each["continue_training"] for each in reports)

    def count_samples(self, count: Callable[[], int]) -> int:
        def count_and_report() -> tuple[int, dict[str, object]]:
            # Non-finite weights on one rank would make every rank's gradient non-finite.
            get_runtime(self._model).updates.roll_back_if_invalid()
            return count(), self._get_settings()

        counts, reports = zip(*self.ranks.gather_results(count_and_report), strict=True)
        _require_equal(reports)
        self.sample_counts, self._ran_parallel_update = list(counts), False
        return sum(counts)

    def check_schedule_values(self, values: dict[str, object]) -> None:
        _require_equal(self.ranks.all_gather(values))
        self._ran_parallel_update = True

    def finish_update(self) -> None:
        if not self._ran_parallel_update:
            raise TypeError(
                f"{self._model.__class__.__name__}.train must call SafePPO.train, "
                "which averages the gradients over the ranks."
            )
        # Ranks on different code paths or processors round differently, and each has its own batch-norm statistics.
        self.broadcast_tensors(
            [tensor for named in get_runtime(self._model).weights.get_tensors() for tensor in named.values()]
        )


class _RemoteTimestepCounter(CallbackList):
    """Adds the other ranks' timesteps to ``num_timesteps`` at each step, before any callback reads it.

    :param root: The initialized callback that contains all others
    """

    def __init__(self, root: BaseCallback, world_size: int) -> None:
        super().__init__([root])
        self.model, self._remote_timesteps = root.model, root.model.n_envs * (world_size - 1)
        self._progress_bars = [each for each in walk_callbacks(root) if isinstance(each, ProgressBarCallback)]

    def _on_step(self) -> bool:
        self.model.num_timesteps += self._remote_timesteps
        for progress_bar in self._progress_bars:
            progress_bar.pbar.update(self._remote_timesteps)
        return super()._on_step()


def _get_silent_settings(callback: BaseCallback) -> dict[str, object]:
    """Return the attributes with which a callback prints and writes nothing, apart from calling ``model.save``."""
    if isinstance(callback, EvalCallback):
        return {"log_path": None, "verbose": 0}
    return {"save_vecnormalize": False} if getattr(callback, "save_vecnormalize", False) else {}


def _require_equal(reports: Sequence[Mapping[str, object]]) -> None:
    for rank, report in enumerate(reports):
        for key, value in report.items():
            if (expected := reports[0].get(key, value)) != value:
                raise ValueError(
                    f"Every rank needs the same settings, but {key} is {expected} on rank 0 and {value} on rank {rank}."
                )


def _hash_parameters(parameters: dict[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for _, tensor in sorted(dict(iterate_named_leaves(parameters, th.Tensor)).items()):
        digest.update(f"{tensor.device.type} {tensor.dtype}".encode())
        digest.update(tensor.cpu().double().numpy(force=True).tobytes())
    return digest.digest()
