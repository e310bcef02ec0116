"""SB3's Nature CNN on the CPU, in the memory layout and the chunk size at which its convolutions are fastest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common import policies
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor, nn

from sb3_safe.compat.library_code import is_unmodified
from sb3_safe.compat.onednn import apply_linear
from sb3_safe.compat.patching import Replacement
from sb3_safe.compat.torch_internals import is_tracing

# The activations of this many pixels stay in the cache, and in memory that the allocator has at hand.
_PIXELS_PER_THREAD = 32 * 4 * 84 * 84
_MIN_PIXELS = _PIXELS_PER_THREAD // 8
_LAYERS = [*[nn.Conv2d, nn.ReLU] * 3, nn.Flatten]


class Images:
    """Speeds up each Nature CNN in a policy.

    :param is_supported: Tells whether a CNN holds only torch's own layers, and no hooks
    :param call: Calls a function as an eager node
    """

    def __init__(self, is_supported: Callable[[nn.Module], bool], call: Callable[..., Tensor]) -> None:
        self._is_supported, self._call = is_supported, call

    def iterate_replacements(self, policy: BasePolicy) -> Iterator[Replacement]:
        """Yield the faster methods for the modules of ``policy``."""
        for module in policy.modules():
            if type(module) is NatureCNN:
                yield module, "forward", partial(self._run_forward, module)
            elif isinstance(module, BaseModel) and type(module.features_extractor) is NatureCNN:
                yield module, "extract_features", partial(self._extract_features, module)

    def _is_applicable(self, extractor: Any, images: object) -> bool:
        if not (isinstance(images, Tensor) and images.numel() >= _MIN_PIXELS and images.is_cpu and images.dim() == 4):
            return False
        is_standard = type(extractor) is NatureCNN and list(map(type, extractor.cnn.children())) == _LAYERS
        is_standard = (
            is_standard and extractor.cnn[0].padding_mode == "zeros" and type(extractor.linear) is nn.Sequential
        )  # type: ignore[attr-defined]
        return is_standard and not is_tracing() and self._is_supported(extractor)  # type: ignore[arg-type]

    def _run_forward(self, extractor: NatureCNN, forward: Callable[[Tensor], Tensor], observations: Tensor) -> Tensor:
        return (
            _compute_features(extractor, 1, observations)
            if self._is_applicable(extractor, observations)
            else forward(observations)
        )

    def _extract_features(
        self, owner: BaseModel, extract: Callable[..., object], obs: Tensor, *args: object, **kwargs: object
    ) -> object:
        """From here the images are still bytes, a quarter as much to rearrange."""
        extractor = owner.features_extractor
        shared = getattr(owner, "vf_features_extractor", extractor) is extractor
        is_standard = (
            shared and not kwargs and (not args or args[0] is extractor) and is_unmodified(policies.preprocess_obs)
        )
        if not (is_standard and self._is_applicable(extractor, obs) and obs.dtype == th.uint8):
            return extract(obs, *args, **kwargs)
        scale = 255 if owner.normalize_images and is_image_space(owner.observation_space) else 1
        return self._call(_compute_features, extractor, scale, obs)


def _compute_features(extractor: NatureCNN, scale: int, images: Tensor) -> Tensor:
    first, *others = list(extractor.cnn)[:-1:2]
    # A convolution is linear, so its few weights can be scaled in place of the many pixels.
    assert isinstance(first, nn.Conv2d)
    settings: Any = (first.weight / scale, first.bias, first.stride, first.padding, first.dilation, first.groups)

    def convolve_chunk(chunk: Tensor) -> Tensor:
        hidden = chunk.contiguous(memory_format=th.channels_last)
        hidden = nn.functional.conv2d(hidden if hidden.is_floating_point() else hidden.float(), *settings).relu_()
        for layer in others:
            hidden = layer(hidden).relu_()
        return extractor.cnn[-1](hidden)

    size = max(_PIXELS_PER_THREAD * th.get_num_threads() // images[0].numel(), 1)
    features = th.cat([convolve_chunk(chunk) for chunk in images.split(size)])
    for layer in extractor.linear:
        features = (
            apply_linear(layer, features) if type(layer) is nn.Linear and features.dim() == 2 else layer(features)
        )
    return features
