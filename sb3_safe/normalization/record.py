"""How an env normalizes observations and rewards, as a value that is independent of the env and is stored in zips."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage

from sb3_safe.core.trees import iterate_leaves
from sb3_safe.core.values import InvalidValue, find_invalid
from sb3_safe.core.wrappers import get_vec_layers
from sb3_safe.normalization.gymnasium_wrappers import NormalizerState, get_normalizer_states, pool_states

DEFAULT_SETTINGS = {
    name: inspect.signature(VecNormalize).parameters[name].default
    for name in ("norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
}
# Marks the VecNormalize with which ``model.normalized`` reproduces Gymnasium's normalizers.
PROXY_ATTRIBUTE = "_sb3_safe_gymnasium_proxy"
# SB3's wrappers that change no observation and no action.
TRANSPARENT_VEC_WRAPPERS = frozenset({"VecCheckNan", "VecMonitor", "VecVideoRecorder"})
_GYMNASIUM_CLASS_NAMES = {"observation": "NormalizeObservation", "reward": "NormalizeReward"}


class Source(NamedTuple):
    """Identifies one set of running statistics, such as ``("VecNormalize", 'observation["position"]')``."""

    wrapper: str
    label: str


@dataclass
class Normalization:
    """The statistics and settings of an env's normalizers. The default describes an env without any.

    :ivar settings: Those of the outermost ``VecNormalize``, which the next five fields describe too
    :ivar obs_rms: As in ``VecNormalize``, and empty if observations are not normalized
    :ivar wrappers: The classes of the ``VecNormalize`` and of the wrappers around it, innermost first
    :ivar plain: Whether it is the only ``VecNormalize``, and not a subclass
    :ivar recent_return: The largest absolute discounted return of the episodes in progress
    :ivar gymnasium: Gymnasium's normalizers, innermost first, pooled over the envs
    :ivar vec_wrappers: The classes of all VecEnv wrappers, innermost first. It is None for a zip of version 0.2,
        which has no record of ``gymnasium`` either.
    :ivar raw_dtypes: The dtype of each part of the observation beneath the ``VecNormalize``, by label
    """

    settings: dict[str, Any] = field(default_factory=lambda: {**DEFAULT_SETTINGS, "norm_reward": False})
    obs_rms: RunningMeanStd | dict[str, RunningMeanStd] = field(default_factory=dict)
    ret_rms: RunningMeanStd = field(default_factory=RunningMeanStd)
    wrappers: list[str] = field(default_factory=list)
    plain: bool = True
    recent_return: float = 0.0
    gymnasium: list[NormalizerState] = field(default_factory=list)
    vec_wrappers: list[str] | None = None
    raw_dtypes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_env(cls, env: VecEnv | None, query_workers: bool = True) -> Normalization:
        """Describe an env. The statistics of its ``VecNormalize`` are not copied, and keep changing with it.

        :param env: A VecEnv with all its wrappers, or None
        :param query_workers: If False, Gymnasium's normalizers in workers are described as they were last read
        """
        if env is None:
            return cls()
        gymnasium, layers = pool_states(env, get_normalizer_states(env, query_workers)), []
        for layer in (layer for layer in get_vec_layers(env) if isinstance(layer, VecEnvWrapper)):
            if isinstance(layer, VecNormalize) and is_gymnasium_proxy(layer):
                gymnasium += [_describe_proxy(layer)] if layer.norm_obs else []
            elif not (isinstance(layer, VecTransposeImage) and layer.skip):
                layers.append(layer)
        names = [type(layer).__name__ for layer in layers]
        indices = [index for index, layer in enumerate(layers) if isinstance(layer, VecNormalize)]
        result = cls()
        if indices:
            normalizer = cast(VecNormalize, layers[indices[-1]])
            result = cls.from_vec_normalize(normalizer)
            result.wrappers, result.plain = names[indices[-1] :], result.plain and len(indices) == 1
            result.recent_return = float(np.abs(normalizer.returns).max())
            result.raw_dtypes = _get_raw_dtypes(normalizer)
        result.gymnasium, result.vec_wrappers = gymnasium, names
        return result

    @classmethod
    def from_vec_normalize(cls, normalizer: VecNormalize) -> Normalization:
        """Describe one ``VecNormalize``, which may have been unpickled without an env."""
        obs_rms = normalizer.obs_rms if normalizer.norm_obs else {}
        if obs_rms and isinstance(obs_rms, dict):
            obs_rms = {key: obs_rms[key] for key in vars(normalizer).get("norm_obs_keys") or obs_rms}
        settings = {name: getattr(normalizer, name) for name in DEFAULT_SETTINGS}
        return cls(settings, obs_rms, normalizer.ret_rms, [type(normalizer).__name__], type(normalizer) is VecNormalize)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Normalization:
        """Read the result of :meth:`to_json`, of this or an earlier release."""
        obs_rms_by_key = {key: _create_statistics(item) for key, item in record["obs_rms_by_key"].items()}
        gymnasium = [
            {**state, "mean": np.array(state["mean"], np.float64), "var": np.array(state["var"], np.float64)}
            for state in record.get("gymnasium", [])
        ]
        return cls(
            {name: record["settings"][name] for name in DEFAULT_SETTINGS},
            _create_statistics(record["obs_rms"]) if record["obs_rms"] else obs_rms_by_key,
            _create_statistics(record["ret_rms"]),
            record["wrappers"],
            record["plain"],
            record.get("recent_return", 0.0),
            cast(list[NormalizerState], gymnasium),
            record.get("vec_wrappers"),
            record.get("raw_dtypes", {}),
        )

    def to_json(self) -> dict[str, Any]:
        """Return built-in types, which any Python and any NumPy can read."""
        obs_rms_by_key = self.obs_rms if isinstance(self.obs_rms, dict) else {}
        return {
            "settings": _convert_to_builtins(self.settings),
            "obs_rms": None if isinstance(self.obs_rms, dict) else _convert_to_builtins(vars(self.obs_rms)),
            "obs_rms_by_key": {key: _convert_to_builtins(vars(rms)) for key, rms in obs_rms_by_key.items()},
            "ret_rms": _convert_to_builtins(vars(self.ret_rms)),
            "wrappers": self.wrappers,
            "plain": self.plain,
            "recent_return": self.recent_return,
            "gymnasium": [_convert_to_builtins(state) for state in self.gymnasium],
            "vec_wrappers": self.vec_wrappers,
            "raw_dtypes": self.raw_dtypes,
        }

    @property
    def has_normalizers(self) -> bool:
        """Whether the env has a ``VecNormalize`` or one of Gymnasium's normalizers."""
        return bool(self.wrappers or self.gymnasium)

    @property
    def vec_observation_statistics(self) -> dict[str, RunningMeanStd]:
        """The statistics of each part of the observation that ``VecNormalize`` normalizes, by label."""
        return dict(iterate_leaves(self.obs_rms, "observation"))

    @property
    def gymnasium_observation_states(self) -> list[NormalizerState]:
        """The state of each ``NormalizeObservation``, innermost first."""
        return [state for state in self.gymnasium if state["kind"] == "observation"]

    def get_statistics(self, include_rewards: bool = True) -> dict[Source, RunningMeanStd]:
        """Return the statistics in use, of all normalizers.

        :param include_rewards: Whether to include those of rewards, which matter only to training
        """
        statistics = {
            Source(_GYMNASIUM_CLASS_NAMES[state["kind"]], state["kind"]): _create_statistics(state)
            for state in self.gymnasium
        }
        statistics |= {Source("VecNormalize", label): rms for label, rms in self.vec_observation_statistics.items()}
        if self.settings["norm_reward"]:
            statistics[Source("VecNormalize", "reward")] = self.ret_rms
        return {source: rms for source, rms in statistics.items() if include_rewards or source.label != "reward"}

    def is_unused(self) -> bool:
        """Return whether all statistics still have their initial values."""
        return all(map(has_initial_values, (self.ret_rms, *self.get_statistics().values())))

    def find_invalid(self) -> InvalidValue | None:
        """Return the first value that is not finite among the statistics in use."""
        for source, rms in self.get_statistics().items():
            for name, values in (("mean", rms.mean), ("variance", rms.var)):
                if error := find_invalid("statistics", values, f"{source.wrapper}'s {name} of {source.label}", np.inf):
                    return error
        return None


def is_gymnasium_proxy(layer: VecEnv) -> bool:
    """Return whether ``model.normalized`` created this layer for a model that has Gymnasium's normalizers."""
    return PROXY_ATTRIBUTE in vars(layer)


def has_initial_values(statistics: RunningMeanStd | NormalizerState) -> bool:
    """Return whether statistics are unused. The count does not suffice, since users assign ``mean`` and ``var``."""
    values = statistics if isinstance(statistics, dict) else vars(statistics)
    return bool(values["count"] < 1 and not np.any(values["mean"]) and np.all(values["var"] == 1))


def _get_raw_dtypes(normalizer: VecNormalize) -> dict[str, str]:
    raw_spaces = iterate_leaves(normalizer.venv.observation_space, "observation")
    dtypes = {label: np.dtype(space.dtype).name for label, space in raw_spaces}
    # VecNormalize replaces the space of an image in a Dict in place, also for the env beneath it.
    last_observations = iterate_leaves(vars(normalizer).get("old_obs"), "observation")
    return dtypes | {label: "uint8" for label, batch in last_observations if getattr(batch, "dtype", None) == np.uint8}


def _describe_proxy(proxy: VecNormalize) -> NormalizerState:
    assert isinstance(proxy.obs_rms, RunningMeanStd)
    return NormalizerState(
        kind="observation",
        mean=proxy.obs_rms.mean,
        var=proxy.obs_rms.var,
        count=float(proxy.obs_rms.count),
        epsilon=proxy.epsilon,
        dtype=np.dtype(proxy.venv.observation_space.dtype).name,
        outer_wrappers=[],
        recent_return=0.0,
    )


def _convert_to_builtins(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in values.items()}


def _create_statistics(values: Mapping[str, Any]) -> RunningMeanStd:
    rms = RunningMeanStd(float(values["count"]))
    rms.mean, rms.var = np.array(values["mean"], np.float64), np.array(values["var"], np.float64)
    return rms
