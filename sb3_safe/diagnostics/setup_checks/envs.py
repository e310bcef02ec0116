"""Checks of the training env's spaces, wrappers and first steps."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Mapping

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, unwrap_vec_normalize
from torch import Tensor, nn

from sb3_safe.compat.library_code import is_sb3_class
from sb3_safe.core.callbacks import walk_callbacks
from sb3_safe.core.trees import iterate_leaves
from sb3_safe.core.values import find_first_index
from sb3_safe.core.wrappers import get_normalized_labels, get_vec_layers, iterate_layers
from sb3_safe.diagnostics.setup_checks.context import LearnCall
from sb3_safe.diagnostics.setup_checks.records import MAGNITUDE_LIMIT, TANH_INPUT_LIMIT
from sb3_safe.normalization.record import is_gymnasium_proxy

# Sources of observations: before any cast, before VecNormalize, as the policy gets them, and at the end of an
# episode, where the terminal observation shows a value from before a wrapper's cast.
ENV_SOURCE, RAW_SOURCE, POLICY_SOURCE, TERMINAL_SOURCE = "env", "raw", "policy", "terminal"
_MIN_IMAGE_COUNT, _MIN_CONSTANT_COUNT, _MIN_CONSTANT_STEP_COUNT = 128, 256, 32
_MIN_RECURRENCE_COUNT = 4
_DATA_WRAPPER_CLASSES = (gym.ObservationWrapper, gym.ActionWrapper)
# Wrappers that perturb only the training env on purpose, and ClipAction, whose work SB3 does too.
_OPTIONAL_WRAPPER_NAME = re.compile(r"nois[ey]|random|augment|perturb|sticky|dropout|^ClipAction$", re.IGNORECASE)


def check_action_start(call: LearnCall) -> str | None:
    """A discrete action space does not start at 0."""
    return _describe_start(call.env.action_space, "action", "actions fall outside it", "add the start to the action")


def check_observation_start(call: LearnCall) -> str | None:
    """A discrete observation space does not start at 0."""
    effect, remedy = "its one-hot encoding fails", "subtract the start from the observation"
    return _describe_start(call.env.observation_space, "observation", effect, remedy)


def _describe_start(space: spaces.Space[object], name: str, effect: str, remedy: str) -> str | None:
    for label, leaf in iterate_leaves(space, name):
        if isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)) and np.any(leaf.start):
            return (
                f"The space of {label} is {leaf}, but SB3 ignores its start and counts from 0, so {effect}. "
                f"Declare the space without start, and {remedy} in the env."
            )
    return None


def check_action_dtype(call: LearnCall) -> str | None:
    """A ``Box`` of actions has an integer dtype."""
    space = call.env.action_space
    if not isinstance(space, spaces.Box) or np.dtype(space.dtype).kind == "f":
        return None
    return (
        f"The action space declares dtype {space.dtype}, so the buffer truncates the actions that are trained on. "
        "Declare dtype=np.float32 and round in step, or use MultiDiscrete."
    )


def check_frame_stack_dtype(call: LearnCall) -> str | None:
    """``VecFrameStack`` casts the output of ``VecNormalize`` back to an integer dtype."""
    for layer in get_vec_layers(call.env):
        normalized_labels = get_normalized_labels(layer.venv) if isinstance(layer, VecFrameStack) else ()
        for label, space in iterate_leaves(layer.observation_space, "observation"):
            if label in normalized_labels and np.dtype(space.dtype).kind != "f":
                return (
                    f"VecFrameStack truncates the normalized {label}, because its space declares dtype {space.dtype}. "
                    "Declare dtype=np.float32, or swap the wrappers: VecNormalize(VecFrameStack(vec_env, n_stack))."
                )
    return None


def check_reset_result(call: LearnCall) -> str | None:
    """``reset`` returns only an observation, which has two elements and so unpacks without an error."""
    info = next(iter(vars(call.env.unwrapped).get("reset_infos", ())), None)
    if not isinstance(info, (np.ndarray, np.generic, int, float, str)):
        return None
    return (
        f"The env's reset returned {info!r} as its info. It probably returns only the observation, as in the old gym "
        "API, and then the first observation of each episode is wrong. Return (observation, {}) from reset."
    )


def check_evaluation_wrappers(call: LearnCall) -> str | None:
    """The env of an ``EvalCallback`` lacks an observation or action wrapper of the training env."""
    for callback in walk_callbacks(call.callback):
        if not isinstance(callback, EvalCallback) or not isinstance(callback.eval_env, VecEnv):
            continue
        names = _find_missing_wrappers(call.env.unwrapped, callback.eval_env.unwrapped)
        # model.normalized reproduces NormalizeObservation with a VecEnv wrapper.
        if any(map(is_gymnasium_proxy, get_vec_layers(callback.eval_env))):
            names = [name for name in names if name != "NormalizeObservation"]
        if names:
            remedy = "Build both envs with the same wrappers."
            if names == ["NormalizeObservation"]:
                remedy = "Pass model.normalized(eval_env) to the callback."
            return (
                f"The evaluation env of {type(callback).__name__} lacks {' and '.join(names)}, which the training env "
                "has. So the policy is evaluated on other observations or actions than it is trained on, and the "
                f"score and the best model are wrong. {remedy}"
            )
    return None


def _find_missing_wrappers(training_env: VecEnv, evaluation_env: VecEnv) -> list[str]:
    if isinstance(training_env, DummyVecEnv) and isinstance(evaluation_env, DummyVecEnv):
        training_classes, evaluation_classes = (
            [type(layer) for layer in iterate_layers(env.envs[0])] for env in (training_env, evaluation_env)
        )
        # An env of another class may transform the data by itself.
        if training_classes[-1].__name__ != evaluation_classes[-1].__name__:
            return []
        names = [cls.__name__ for cls in training_classes if issubclass(cls, _DATA_WRAPPER_CLASSES)]
        evaluation_names = {base.__name__ for cls in evaluation_classes for base in cls.__mro__}
    else:
        names, evaluation_names = _query_wrapper_names(training_env, evaluation_env)
    return [name for name in names if name not in evaluation_names and not _OPTIONAL_WRAPPER_NAME.search(name)]


def _query_wrapper_names(training_env: VecEnv, evaluation_env: VecEnv) -> tuple[list[str], set[str]]:
    """Return the wrappers of envs in workers, if the evaluation env has no wrapper at all of a kind that it needs."""
    envs = (training_env, evaluation_env)
    # The methods of any other VecEnv may be the user's code.
    if not all(isinstance(env, (DummyVecEnv, SubprocVecEnv)) for env in envs):
        return [], set()
    # A class of the user's may be unknown in a worker process, so only Gymnasium's are sent.
    for base_class in _DATA_WRAPPER_CLASSES:
        if [env.env_is_wrapped(base_class, [0])[0] for env in envs] == [True, False]:
            # The text of a wrapped env is <Outer<Inner<Env instance>>>.
            training_names, evaluation_names = (
                re.findall(r"\w+", env.env_method("__str__", indices=[0])[0]) for env in envs
            )
            subclass_names = _list_subclass_names(_DATA_WRAPPER_CLASSES)
            return [name for name in training_names if name in subclass_names], set(evaluation_names)
    return [], set()


def _list_subclass_names(classes: tuple[type, ...]) -> set[str]:
    return {name for cls in classes for name in (cls.__name__, *_list_subclass_names(tuple(cls.__subclasses__())))}


def check_observation_cast(call: LearnCall) -> str | None:
    """The declared dtype changes an observation by a large part of its range."""
    normalized_labels = get_normalized_labels(call.env)
    for source in (ENV_SOURCE, POLICY_SOURCE, TERMINAL_SOURCE):
        for label, statistics in call.samples.iterate_statistics(source):
            span = statistics.high - statistics.low
            is_lost = (span > 0) & (statistics.cast_error > np.maximum(span / 10, 1e-3))
            # No buffer casts a normalized observation to the dtype of the raw one.
            if not is_lost.any() or (source != ENV_SOURCE and label in normalized_labels):
                continue
            index, dtype = find_first_index(is_lost), statistics.dtype
            return (
                f"{label}{list(index) or ''} went from {statistics.low[index]:.10g} to {statistics.high[index]:.10g}, "
                f"but its space declares dtype {dtype}, and the cast changes it by up to "
                f"{statistics.cast_error[index]:.3g}. Declare a Box with dtype=np.float"
                f"{64 if dtype == np.float32 else 32}, or return values that {dtype} can hold."
            )
    return None


def check_observation_scale(call: LearnCall) -> str | None:
    """The network's input is far too large in three steps of four."""
    for label, statistics in call.samples.iterate_statistics(POLICY_SOURCE):
        min_count = 0.75 * statistics.row_count
        if statistics.large_counts[TANH_INPUT_LIMIT] <= min_count or not isinstance(statistics.space, spaces.Box):
            continue
        limit = _get_input_limit(call.policy)
        if limit is None or statistics.large_counts[limit] <= min_count or label in get_normalized_labels(call.env):
            continue
        peaks = np.maximum(np.abs(statistics.low), np.abs(statistics.high))
        index = find_first_index(peaks == peaks.max())
        effect = "saturates the network's first layer" if limit == TANH_INPUT_LIMIT else "dominates all other inputs"
        return (
            f"{label}{list(index) or ''} reached an absolute value of {peaks[index]:.3g}, and the root mean square of "
            f"{label} was above {limit:,} in {statistics.large_counts[limit]} of the first {statistics.row_count} "
            f"samples. That scale {effect}. Normalize the observations: vec_env = VecNormalize(vec_env), or scale them "
            "to about [-1, 1] in the env."
        )
    return None


def _get_input_limit(policy: BasePolicy) -> int | None:
    """Return the magnitude that is too large, or None if a layer or the user's code may rescale the input."""
    classes = set(map(type, policy.modules()))
    if any("norm" in cls.__name__.lower() or not (is_sb3_class(cls) or hasattr(nn, cls.__name__)) for cls in classes):
        return None
    saturates = nn.LSTM in classes or vars(policy).get("activation_fn") in (nn.Tanh, nn.Sigmoid)
    return TANH_INPUT_LIMIT if saturates else MAGNITUDE_LIMIT


def check_image_range(call: LearnCall) -> str | None:
    """An image holds only 0 and 1, and the policy divides it by 255."""
    for label, statistics in call.samples.iterate_statistics(POLICY_SOURCE):
        if statistics.row_count < _MIN_IMAGE_COUNT or statistics.high.max() != 1:
            continue
        if is_image_space(statistics.space) and call.policy.normalize_images:
            return (
                f"The image {label} had no pixel above 1 in the first {statistics.row_count} samples, but the policy "
                "divides images by 255, so its input is almost zero. Multiply the image by 255 in the env, or pass "
                'policy_kwargs={"normalize_images": False}.'
            )
    return None


def check_constant_observations(call: LearnCall) -> str | None:
    """No part of the observation has ever changed. A bandit, whose episodes have one step, needs none."""
    samples = call.samples
    source = RAW_SOURCE if RAW_SOURCE in samples.observations else POLICY_SOURCE
    all_statistics = [statistics for _, statistics in samples.iterate_statistics(source)]
    if samples.continued_step_count < _MIN_CONSTANT_STEP_COUNT or not all_statistics:
        return None
    if any(statistics.has_varied or statistics.row_count < _MIN_CONSTANT_COUNT for statistics in all_statistics):
        return None
    if all(_has_single_value(statistics.space) for statistics in all_statistics):
        return None
    return (
        f"The observation was constant in the first {all_statistics[0].row_count} samples, so the policy cannot "
        "distinguish any two states. Check that the env's step updates the observation that it returns."
    )


def _has_single_value(space: spaces.Space[object]) -> bool:
    if isinstance(space, spaces.Box):
        return bool((space.low == space.high).all())
    return isinstance(space, spaces.Discrete) and int(space.n) == 1


def check_reward_scale(call: LearnCall) -> str | None:
    """The rewards are so large that a critic would take the whole run to reach their returns."""
    if not call.samples.rewards or getattr(unwrap_vec_normalize(call.env), "norm_reward", False):
        return None
    magnitudes = np.abs(np.concatenate(call.samples.rewards), dtype=np.float64)
    # One large reward is not a scale.
    if np.count_nonzero(magnitudes >= MAGNITUDE_LIMIT) < 3 or not magnitudes.mean() >= MAGNITUDE_LIMIT:
        return None
    return (
        f"The rewards of the first {len(magnitudes)} samples have a mean absolute value of {magnitudes.mean():.3g}. A "
        "critic starts near 0, and hardly learns returns of that scale. Normalize the rewards: "
        "vec_env = VecNormalize(vec_env, norm_reward=True), or scale them to about 1 in the env."
    )


def check_action_bounds(call: LearnCall) -> str | None:
    """The bounds are so far from 0, where a Gaussian policy starts, that every action is clipped to the nearer one."""
    space, log_std = call.env.action_space, getattr(call.policy, "log_std", None)
    if not isinstance(space, spaces.Box) or not isinstance(log_std, Tensor) or call.policy.squash_output:
        return None
    nearest = np.clip(0, space.low, space.high)
    if not nearest.any() or not call.samples.actions:
        return None
    is_far = (np.abs(nearest) > 2.5 * log_std.max().exp().item()) & (space.low < space.high)
    actions = np.concatenate(call.samples.actions).reshape(-1, *space.shape)
    clipped_counts = (np.clip(actions, space.low, space.high) == nearest).sum(0)
    is_stuck = is_far & (clipped_counts > 0.95 * len(actions))
    if not is_stuck.any():
        return None
    index = find_first_index(is_stuck)
    return (
        f"action{list(index)} has the bounds [{space.low[index]:.3g}, {space.high[index]:.3g}], which are out of the "
        f"policy's reach: it was clipped to {nearest[index]:.3g} in {clipped_counts[index]} of the first "
        f"{len(actions)} samples. Rescale the actions: env = gymnasium.wrappers.RescaleAction(env, -1, 1)."
    )


def check_recurring_fault(call: LearnCall) -> str | None:
    """Nearly every episode that has a fault has its first at the same step."""
    fault_steps = call.record.fault_steps
    for (kind, step), count in fault_steps.counts.most_common(1):
        min_count = max(_MIN_RECURRENCE_COUNT * len(fault_steps.env_indices), 0.9 * fault_steps.counts.total())
        # At a high rate of random faults, step 1 is the most likely one.
        if count >= min_count and step > 1:
            return (
                f"The same {kind} fault occurred at step {step:,} of {count} episodes, which suggests a missing value "
                f"in the env's data, about {step:,} rows after the start of an episode. If the fault truncates the "
                "episode, no later row is ever trained on. Fill or drop such rows, as with frame.ffill().dropna()."
            )
    return None


def explain_old_api(call: LearnCall | None, error: Exception) -> str | None:
    """An error has come from unpacking the result of an env that has the old gym API."""
    # The text includes the traceback from a worker process, if the error carries one.
    text = "".join(traceback.format_exception(error))
    if re.search(r"\.step\(.*\n(.*\^\n)?\s*ValueError: not enough values to unpack \(expected 5, got 4\)", text):
        return (
            "The env's step returned 4 values, as in the old gym API. Gymnasium's API needs 5: "
            "return observation, reward, terminated, truncated, info."
        )
    unpacking_error = r"\.reset\(.*\n(.*\^\n)?\s*\w+: (.* values to unpack \(expected 2|cannot unpack non-iterable)"
    if re.search(rf"{unpacking_error}|reset\(\) got an unexpected keyword argument '(seed|options)'", text):
        return (
            "The env's reset has the old gym API. Gymnasium's API needs "
            "def reset(self, *, seed=None, options=None), which must return observation, info."
        )
    return check_reset_result(call) if call and isinstance(error, (TypeError, IndexError)) else None


def explain_discrete_range(call: LearnCall | None, error: Exception) -> str | None:
    """An error has come from the one-hot encoding of a discrete observation that is out of range."""
    if call is None or not re.search(r"Class values must be|device-side assert", str(error)):
        return None
    leaf_spaces = dict(iterate_leaves(call.env.observation_space, "observation"))
    for label, value in _iterate_recent_observations(call):
        space = leaf_spaces.get(label)
        if value is None or not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            continue
        class_counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        rows = np.asarray(value).reshape(-1, *class_counts.shape)
        if (is_outside := (rows < 0) | (rows >= class_counts)).any():
            row_index, *index = find_first_index(is_outside)
            return (
                f"{label}{index or ''} is {rows[(row_index, *index)]}, but SB3 encodes {space} only from 0 to "
                f"{class_counts[tuple(index)] - 1}. Enlarge the space, or correct the observation. The last "
                "observation of an episode must be in the space too."
            )
    return None


def _iterate_recent_observations(call: LearnCall) -> Iterator[tuple[str, object]]:
    """Yield the labelled arrays of all observations that the policy may just have been given."""
    buffer_attributes: Mapping[str, object] = getattr(call.attributes.get("replay_buffer"), "__dict__", {})
    for observation in (
        call.attributes["_last_obs"],
        *(info.get("terminal_observation") for info in call.last_infos),
        *(buffer_attributes.get(name) for name in ("observations", "next_observations")),
    ):
        yield from iterate_leaves(observation, "observation")
