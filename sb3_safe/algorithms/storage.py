"""The mixin for saving and loading."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import load_from_zip_file, open_path
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_safe.algorithms.base import SafeAlgorithm
from sb3_safe.algorithms.runtime import ATTRIBUTE, get_runtime
from sb3_safe.checkpoint.archive import ArchiveMetadata, File, add_record, find_pickling_error, open_archive
from sb3_safe.checkpoint.atomic import open_destination
from sb3_safe.checkpoint.load_mistakes import warn_if_discarded, warn_of_unknown_arguments
from sb3_safe.compat.patching import Patches, suspend_patches
from sb3_safe.core.health import NumericalError, warn
from sb3_safe.core.trees import iterate_named_leaves
from sb3_safe.envs.gymnasium_vec_env import GymnasiumVecEnv
from sb3_safe.export.exporter import convert_to_onnx
from sb3_safe.export.preprocessing import plan_export
from sb3_safe.normalization.mismatches import infer_vec_normalize
from sb3_safe.normalization.record import Normalization
from sb3_safe.normalization.transfer import wrap_for_evaluation

SelfSafe = TypeVar("SelfSafe", bound="SafeStorage")

_UNCHANGED = "Nothing was saved, and any earlier file is unchanged."


class SafeStorage(SafeAlgorithm):
    """Saves atomically, stores the normalization with the weights, and never loads weights that are not finite."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(load := vars(cls).get("load"), classmethod):
            cls.load = warn_if_discarded(load)  # type: ignore[assignment, method-assign]

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load parameters as SB3 does. If any is not finite, the model is left unchanged.

        :param load_path_or_dict: A result of ``get_parameters``, or a zip, whose statistics fill unused normalizers
        :param exact_match: Whether each module and each of its parameters must be given
        :param device: The device onto which a zip's tensors are read
        :raises NumericalError: If a parameter is not finite
        """
        parameters, metadata = load_path_or_dict, None
        if not isinstance(parameters, dict):
            with open_archive(parameters, require_data=False) as archive:
                metadata = ArchiveMetadata(archive) if "data" in archive.namelist() else None
                device = self.device if device == "auto" else device
                parameters = load_from_zip_file(parameters, device=device, load_data=False)[1]
        runtime = get_runtime(self)
        runtime.updates.refuse_invalid_weights(
            "Load an earlier checkpoint.", dict(iterate_named_leaves(parameters, th.Tensor))
        )
        super().set_parameters(parameters, exact_match, device)
        runtime.update.on_weights_replaced()
        if runtime.is_running:
            runtime.updates.take_snapshot()
        if metadata:
            # Whether observations were normalized too is in pickles, which set_parameters does not read.
            inferred = "reward" if metadata.has_unrecorded_vec_normalize else None
            runtime.origin.on_set_parameters(metadata.normalization, self.env, metadata.is_trained, inferred)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Set the env as SB3 does.

        :param env: The new env. After ``load``, its unused normalizers are filled from the zip.
        :param force_reset: Whether the next ``learn`` resets the env
        """
        old_env = self.env
        super().set_env(env, force_reset)
        get_runtime(self).origin.on_set_env(old_env, self.env, is_trained=self.num_timesteps > 0)

    def normalized(self, env: GymEnv | VectorEnv[Any, Any, Any]) -> VecNormalize:
        """Return ``env`` in a frozen ``VecNormalize`` that applies the model's statistics and leaves rewards raw.

        :param env: A Gymnasium env, a Gymnasium vector env or a VecEnv. If it has Gymnasium's normalizers, they get
            the statistics and are frozen in place.
        :raises ValueError: If the model's zip did not record its normalization, or that does not fit ``env``
        """
        normalization = get_runtime(self).origin.get_normalization(self.env)
        if normalization is None:
            raise ValueError(
                "This model's zip does not say how its env was normalized: plain SB3 or an earlier sb3_safe saved it. "
                "If it was trained under VecNormalize, use VecNormalize.load(path, env) with that wrapper's own file."
            )
        if isinstance(env, VectorEnv):
            env = GymnasiumVecEnv(env)
        elif not isinstance(env, VecEnv):
            monitored_env = env if is_wrapped(env, Monitor) else Monitor(env)
            env = DummyVecEnv([lambda: monitored_env])
        return wrap_for_evaluation(normalization, env, self.env)

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, except that an earlier file stays intact until the new one is on the disk.

        :param path: A path or an open file
        :param exclude: Attributes to omit, in addition to the default ones
        :param include: Attributes to save although they are omitted by default
        :raises NumericalError: If the weights or the normalization's statistics are not finite
        """
        runtime = get_runtime(self)
        normalization = _validate_for_saving(self)
        exclude, include = set(exclude or ()), set(include or ())
        # Appending to a zip requires reading it, which the user's own file may not allow.
        content = io.BytesIO()
        with suspend_patches(self), Patches() as patches:
            for name, value in runtime.update.state_dict().items():
                patches.set(self, name, value)
            try:
                super().save(content, exclude, include)
            except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError) as error:
                omitted = exclude.union(self._excluded_save_params()) - include
                omitted |= {name.partition(".")[0] for names in self._get_torch_save_params() for name in names}
                attributes = {name: value for name, value in vars(self).items() if name not in omitted}
                if pickling_error := find_pickling_error(attributes):
                    raise pickling_error from error
                raise
        add_record(content, normalization, self.get_parameters().get("policy", {}))
        with open_destination(path, "zip", "zip" not in runtime.unrestored) as file:
            open_path(file, "w").write(content.getvalue())
            file.flush()

    def export(self, path: File) -> None:
        """Write the deterministic policy as an ONNX file that maps raw observations to the env's actions.

        The file includes normalization, image preprocessing, and action clipping or rescaling. It is written only if
        its outputs in ONNX Runtime match those of ``predict``. A warning names what its caller must still apply.

        :param path: A path, which gets the suffix ``.onnx`` if it has none, or an open file
        :raises ImportError: If the ``export`` extra is not installed
        :raises ValueError: If the policy or one of the env's wrappers cannot be exported
        """
        if isinstance(path, (str, os.PathLike)) and Path(path).suffix.lower() == ".zip":
            raise ValueError(
                f"path={os.fspath(path)!r} is the name of a saved model. Give the export the suffix .onnx."
            )
        inferred = get_runtime(self).origin.inferred_vec_normalize
        preprocessing = plan_export(self, _validate_for_saving(self), inferred)
        content = convert_to_onnx(self, preprocessing)
        with open_destination(path, "onnx", "zip" not in get_runtime(self).unrestored) as file:
            file.write(content)
            file.flush()
        for note in preprocessing.notes:
            warn(note)

    @warn_if_discarded
    @classmethod
    def load(
        cls: type[SelfSafe],
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfSafe:
        """Load a zip that SB3 or this package saved.

        :param path: A path or an open file
        :param env: The env to continue on. Its unused normalizers are filled with the statistics in the zip.
        :param device: The model's device
        :param custom_objects: Values that replace attributes in the zip, which are then not unpickled
        :param print_system_info: Whether to print the saved and the installed versions
        :param force_reset: Whether the next ``learn`` resets the env
        :param kwargs: Attributes to set, which may include the parameters of this package
        :raises ValueError: If the file is empty, truncated, damaged, from an algorithm that does not fit, or needs
            the Python or NumPy that saved it
        """
        with open_archive(path) as archive:
            metadata = ArchiveMetadata(archive)
        try:
            with metadata.pickles.prepare_custom_objects(custom_objects or {}, kwargs) as objects:
                metadata.check_algorithm(cls.__name__, cls.policy_aliases.values(), objects)
                model = super().load(path, env, device, objects, print_system_info, force_reset, **kwargs)
        except KeyError as error:
            # SB3 takes any ValueError for a sign of an old DQN zip, and then reads keys that other algorithms lack.
            if isinstance(error.__context__, NumericalError):
                raise error.__context__ from None
            if missing := metadata.find_missing_names():
                raise ValueError(f"{metadata.name} cannot be loaded, because it lacks {', '.join(missing)}.") from error
            raise
        get_runtime(model).updates.refuse_invalid_weights("Load an earlier checkpoint.")
        warn_of_unknown_arguments(model, metadata.data, kwargs, custom_objects or {})
        inferred = None
        if metadata.normalization is None and metadata.is_trained:
            # SB3 discards _last_obs when it is given an env.
            last_observation = model._last_obs
            if last_observation is None and "_last_obs" not in (custom_objects or {}):
                with suppress(Exception):
                    last_observation = metadata.pickles.load_attribute("_last_obs")  # type: ignore[assignment]
            inferred = infer_vec_normalize(model, last_observation)
        get_runtime(model).origin.on_load(metadata.normalization, model.env, metadata.is_trained, inferred)
        return model

    def _excluded_save_params(self) -> list[str]:
        # Plain SB3 must be able to open the zip.
        return [*super()._excluded_save_params(), "health", ATTRIBUTE]


def _validate_for_saving(model: SafeStorage) -> Normalization | None:
    """Return the normalization that belongs to the weights, and raise ``NumericalError`` unless both are finite."""
    runtime = get_runtime(model)
    if runtime.is_running:
        runtime.updates.roll_back_if_invalid()
    runtime.updates.refuse_invalid_weights(_UNCHANGED)
    normalization = runtime.origin.get_normalization(model.env)
    if normalization and "weights" not in model.health.ignored and (invalid := normalization.find_invalid()):
        raise NumericalError(f"{invalid.label} {invalid.state}. {_UNCHANGED}")
    return normalization
