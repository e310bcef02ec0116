"""Lets ``device="auto"`` mean the CPU where a GPU would spend its time waiting for launches and copies.

The choice is made before the policy is built. It changes no random stream, and runs no user-defined code.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch as th
import torch.distributed as dist
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from sb3_safe.compat.library_code import SB3_PACKAGES, get_sb3_parent, is_defined_in
from sb3_safe.compat.supported_modules import ROWWISE

# Where benchmarks/devices.py shows that the CPU and the GPU are about equally fast.
MAX_WEIGHTS = 75_000
MAX_ENVS = 32
MAX_BATCH_SIZE = 1024
# The weights times the samples of one gradient step.
MAX_PRODUCTS = 4_000_000
# The same for the step of TRPO's actor. That runs eagerly on the whole rollout, so a GPU gains later.
MAX_TRPO_PRODUCTS = 100_000_000

# With one of these, a subclass may keep modules of its own on the model's device.
_MAY_ADD_MODULES = {"__init__", "_setup_model", "_get_torch_save_params", "train"}


def allows_device_choice(cls: type) -> bool:
    """Return whether a class can have no modules beside its policy, so that the policy's size may decide the device.

    :param cls: The class of a model
    """
    user_classes = (base for base in cls.__mro__[:-1] if not is_defined_in(base, ("sb3_safe", *SB3_PACKAGES)))
    return not any(_MAY_ADD_MODULES & vars(base).keys() for base in user_classes)


def get_device_argument(cls: type, args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
    """Return the ``device`` among the arguments of a constructor.

    :param cls: The class of the model
    :param args: The positional arguments
    :param kwargs: The keyword arguments
    """
    names = inspect.signature(get_sb3_parent(cls)).parameters
    return {**dict(zip(names, args, strict=False)), **kwargs}.get("device", "auto")


def prefer_cpu(model: OnPolicyAlgorithm, fast: bool) -> None:
    """Set a model's device to the CPU, if its policy will be small and of SB3's own layers.

    :param model: A model that has no policy yet
    :param fast: Its ``fast`` setting
    """
    is_distributed = getattr(model, "distributed", False) or (dist.is_available() and dist.is_initialized())
    if not fast or is_distributed or th.get_default_device().type != "cpu" or not _has_stock_mlp_policy(model):
        return
    rollout_size = model.n_steps * model.n_envs
    batch_size = getattr(model, "batch_size", None) or rollout_size
    if model.n_envs > MAX_ENVS or batch_size > MAX_BATCH_SIZE or (weight_count := _count_weights(model)) > MAX_WEIGHTS:
        return
    has_large_actor_step = isinstance(model, TRPO) and weight_count * rollout_size > MAX_TRPO_PRODUCTS
    if weight_count * batch_size <= MAX_PRODUCTS and not has_large_actor_step:
        model.device = th.device("cpu")
        # This takes the place of SB3's warning, which a quiet model gives too.
        print(
            'sb3_safe: device="auto" takes the CPU, which suits a policy this small. Pass device="cuda" for the GPU.',
            file=sys.stdout if model.verbose >= 1 else sys.stderr,
        )


def _has_stock_mlp_policy(model: OnPolicyAlgorithm) -> bool:
    """Return whether the policy will have no CNN, no user-defined code and no optimizer that needs a GPU."""
    if not (isinstance(model.policy_class, type) and is_defined_in(model.policy_class, SB3_PACKAGES)):
        return False
    defaults = {name: each.default for name, each in inspect.signature(model.policy_class).parameters.items()}
    settings: dict[str, Any] = defaults | model.policy_kwargs
    space, optimizer_kwargs = model.observation_space, settings.get("optimizer_kwargs") or {}
    subspaces = space.values() if isinstance(space, spaces.Dict) else ()
    is_normalized = (settings.get("features_extractor_kwargs") or {}).get("normalized_image", False)
    return (
        settings.get("features_extractor_class") in (FlattenExtractor, CombinedExtractor)
        and not any(is_image_space(each, normalized_image=is_normalized) for each in subspaces)
        and settings.get("activation_fn") in ROWWISE
        and not (optimizer_kwargs.get("capturable") or optimizer_kwargs.get("fused"))
    )


def _count_weights(model: OnPolicyAlgorithm) -> int:
    """Count the parameters of a throwaway copy of the policy."""
    settings = {**model.policy_kwargs, "ortho_init": False, "optimizer_class": th.optim.SGD, "optimizer_kwargs": {}}
    if model.use_sde:
        settings["use_sde"] = True
    with th.random.fork_rng(devices=[]):
        policy = model.policy_class(model.observation_space, model.action_space, lambda _: 0.0, **settings)  # type: ignore[arg-type]
    return sum(parameter.numel() for parameter in policy.parameters())
