"""The torch module that is exported: preprocessing, the deterministic policy, and action clipping or rescaling."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sb3_safe.compat.torch_internals import unwrap_compiled
from sb3_safe.export.preprocessing import ObservationInput, Standardization

STATE_NAMES = ("hidden_state", "cell_state")


class _CopyTensorsToCpu(TorchFunctionMode):
    """A policy keeps its last distribution, whose tensors are in an autograd graph, and ``deepcopy`` refuses those."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **kwargs or {})


def copy_policy(model: BaseAlgorithm) -> BasePolicy:
    """Return a copy of the model's policy on the CPU, in evaluation mode and without optimizers."""
    policy: Any = unwrap_compiled(model.policy)
    memo: dict[int, object] = {id(model): model}
    for module in policy.modules():
        memo |= {id(value): None for value in vars(module).values() if isinstance(value, th.optim.Optimizer)}
    for parameter in policy.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach().to("cpu", copy=True), requires_grad=False)
    with _CopyTensorsToCpu():
        policy_copy = copy.deepcopy(policy, memo)
    policy_copy.set_training_mode(False)
    return policy_copy


def get_extra_input_names(policy: BasePolicy) -> tuple[str, ...]:
    """Return the names of the inputs that follow the observations."""
    if isinstance(policy, RecurrentActorCriticPolicy):
        return (*STATE_NAMES, "episode_start")
    return ("action_masks",) if isinstance(policy, MaskableActorCriticPolicy) else ()


class _Standardize(nn.Module):
    """Computes in float32 unless the input has more precision, since many runtimes lack float64."""

    mean: Tensor
    mean_residual: Tensor
    std: Tensor

    def __init__(self, step: Standardization, input_dtype: np.dtype[Any]) -> None:
        super().__init__()
        dtype = np.promote_types(input_dtype, np.float32)
        mean, self.clip = step.mean.astype(dtype), step.clip
        # The rounding error of the mean matters to a feature whose mean is far larger than its deviation.
        for name, values in (("mean", mean), ("mean_residual", step.mean - mean), ("std", step.std)):
            self.register_buffer(name, th.from_numpy(np.array(values, dtype)))

    def forward(self, observation: Tensor) -> Tensor:
        normalized = ((observation.to(self.mean.dtype) - self.mean - self.mean_residual) / self.std).float()
        return normalized.clamp(-self.clip, self.clip) if np.isfinite(self.clip) else normalized


class _Transpose(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


class DeployedPolicy(nn.Module):
    """Maps a batch of raw observations, followed by the inputs in ``get_extra_input_names``, to the env's actions.

    :param policy: A result of :func:`copy_policy`, which is modified
    :param inputs: The observation's parts
    """

    low: Tensor
    high: Tensor

    def __init__(self, policy: Any, inputs: dict[str | None, ObservationInput]) -> None:
        super().__init__()
        self.policy, self.keys = policy, list(inputs)
        self.preprocessors = nn.ModuleList(map(_create_preprocessor, inputs.values()))
        if isinstance(space := policy.action_space, spaces.Box):
            dtype = np.promote_types(space.low.dtype, np.float32)
            self.register_buffer("low", th.from_numpy(np.array(space.low, dtype)))
            self.register_buffer("high", th.from_numpy(np.array(space.high, dtype)))
        if getattr(policy, "_process_sequence", None) is RecurrentActorCriticPolicy._process_sequence:
            policy._process_sequence = _step_lstm

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parts = [preprocess(part) for preprocess, part in zip(self.preprocessors, inputs, strict=False)]
        observation = parts[0] if self.keys == [None] else dict(zip(self.keys, parts, strict=True))
        policy, extra_inputs, states = self.policy, inputs[len(parts) :], ()
        if isinstance(policy, RecurrentActorCriticPolicy):
            *previous_states, episode_starts = extra_inputs
            actions, states = policy._predict(  # type: ignore[assignment]
                observation,  # type: ignore[arg-type]
                lstm_states=tuple(previous_states),  # type: ignore[arg-type]
                episode_starts=episode_starts.float(),
                deterministic=True,
            )
        elif isinstance(policy, MaskableActorCriticPolicy):
            actions = policy._predict(observation, deterministic=True, action_masks=extra_inputs[0])  # type: ignore[arg-type]
        else:
            actions = policy._predict(observation, deterministic=True)
        return self._fit_to_action_space(actions), *states

    def _fit_to_action_space(self, actions: Tensor) -> Tensor:
        actions = actions.reshape(-1, *self.policy.action_space.shape)
        if not isinstance(self.policy.action_space, spaces.Box):
            return actions
        actions = actions.to(self.low.dtype)
        if self.policy.squash_output:
            return self.low + (actions + 1) / 2 * (self.high - self.low)
        return th.minimum(th.maximum(actions, self.low), self.high)


def _create_preprocessor(observation_input: ObservationInput) -> nn.Sequential:
    modules, dtype = nn.Sequential(), observation_input.dtype
    for step in observation_input.steps:
        if isinstance(step, Standardization):
            modules.append(_Standardize(step, dtype))
            dtype = np.dtype(np.float32)
        else:
            modules.append(_Transpose())
    return modules


def _step_lstm(
    features: Tensor, lstm_states: tuple[Tensor, Tensor], episode_starts: Tensor, lstm: nn.LSTM
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Take one time step. sb3-contrib's own method branches on ``episode_starts``, which cannot be exported."""
    is_continued = (1 - episode_starts).reshape(1, -1, 1)
    hidden_states, cell_states = (is_continued * state for state in lstm_states)
    output, next_hidden_states, next_cell_states = features, [], []
    for layer in range(lstm.num_layers):
        input_weight, hidden_weight, input_bias, hidden_bias = (
            getattr(lstm, f"{name}_l{layer}", None) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        gates = functional.linear(output, input_weight, input_bias)  # type: ignore[arg-type]
        gates = gates + functional.linear(hidden_states[layer], hidden_weight, hidden_bias)  # type: ignore[arg-type]
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
        cell_state = forget_gate.sigmoid() * cell_states[layer] + input_gate.sigmoid() * candidate.tanh()
        output = output_gate.sigmoid() * cell_state.tanh()
        next_hidden_states.append(output)
        next_cell_states.append(cell_state)
    return output, (th.stack(next_hidden_states), th.stack(next_cell_states))
