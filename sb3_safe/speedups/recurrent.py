"""RecurrentPPO's LSTMs, in one call for each batch.

sb3-contrib steps through time in Python whenever a batch holds the start of an episode. But its buffer has cut the
sequences there, so only a first step can be one, and masking the initial state does the same.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples, RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BaseModel
from torch import Tensor, nn

from sb3_safe.compat.library_code import is_unmodified
from sb3_safe.compat.patching import has_unmodified_methods
from sb3_safe.compat.supported_modules import CONVOLUTIONAL, RECURRENT, ROWWISE, contains_only, is_unmodified_module
from sb3_safe.compat.torch_internals import GLOBAL_MODULE_HOOKS
from sb3_safe.core.constant import Constant
from sb3_safe.core.trees import map_leaves

States = tuple[Tensor, Tensor]


class _Batch(Constant):
    """Replaces one LSTM's initial states in a minibatch that has no padding.

    :ivar padded_indices: The index of each sample among the ``length`` steps of all sequences
    """

    states: States
    padded_indices: Tensor
    length: int

    def __init__(self, call: Callable[..., Tensor]) -> None:
        self.call = call

    def run(self, features: Tensor, lstm: nn.LSTM) -> Tensor:
        """Pad the samples for the LSTM alone, and return its outputs for them."""
        count = self.states[0].shape[1]
        padded = features.new_zeros(self.length * count, lstm.input_size).index_copy(0, self.padded_indices, features)
        return (
            lstm(padded.view(self.length, count, -1), self.states)[0].flatten(0, 1).index_select(0, self.padded_indices)
        )


class Sequences:
    """Draws minibatches of real samples alone, whose size is fixed, so that a graph can hold all but the LSTMs.

    :param call: Calls a function as an eager node
    """

    def __init__(self, call: Callable[..., Tensor]) -> None:
        self._batches = {"pi": _Batch(call), "vf": _Batch(call)}

    def get_samples(self, buffer: RolloutBuffer, _: object, indices: np.ndarray, env_change: np.ndarray) -> object:
        """Replace ``buffer._get_samples(indices, env_change)``. The minibatch is valid until the next is drawn."""
        to_torch = buffer.to_torch
        episode_starts = buffer.episode_starts[indices].ravel()
        starts = np.logical_or(episode_starts, env_change[indices].ravel())
        starts[0] = True
        first_indices, sequence = np.flatnonzero(starts), np.cumsum(starts) - 1
        step = np.arange(len(indices)) - first_indices[sequence]
        padded_indices, continues = (
            to_torch(step * len(first_indices) + sequence),
            (1 - episode_starts[first_indices])[:, None, None],
        )
        for name, batch in self._batches.items():
            stored = (getattr(buffer, f"{kind}_states_{name}")[indices[first_indices]] for kind in ("hidden", "cell"))
            hidden, cell = (to_torch(np.ascontiguousarray((each * continues).swapaxes(0, 1))) for each in stored)
            batch.states, batch.padded_indices, batch.length = (hidden, cell), padded_indices, int(step.max()) + 1
        observations, actions = map_leaves(
            lambda array: to_torch(array[indices]), (buffer.observations, buffer.actions)
        )
        columns = (
            to_torch(each[indices].ravel())
            for each in (buffer.values, buffer.log_probs, buffer.advantages, buffer.returns)
        )
        fields: Any = (observations, actions, *columns, RNNStates(**self._batches), None, None)  # type: ignore[arg-type]
        return RecurrentRolloutBufferSamples(*fields)


def can_omit_padding(policy: RecurrentActorCriticPolicy) -> bool:
    """Return whether a policy gives the same result for each sample, whatever else is in the batch.

    :param policy: No user-defined code may run in its ``evaluate_actions``
    """
    layers = [child for child in policy.children() if child is not policy.mlp_extractor]
    layers += policy.mlp_extractor.children()
    return (
        has_unmodified_methods(policy, "evaluate_actions", "extract_features", "_process_sequence")
        and has_unmodified_methods(policy, "_get_action_dist_from_latent")
        and has_unmodified_methods(policy.action_dist, "proba_distribution", "log_prob", "entropy")
        and is_unmodified(BaseModel.extract_features)
        and is_unmodified_module(policy.mlp_extractor)
        and not any(GLOBAL_MODULE_HOOKS)
        and all(contains_only(layer, ROWWISE | CONVOLUTIONAL | RECURRENT) for layer in layers)
        and not any(isinstance(module, nn.LSTM) and module.dropout for module in policy.modules())
    )


def process_sequence(
    is_supported: Callable[[nn.Module], bool],
    original: Callable[..., object],
    features: Tensor,
    lstm_states: States | _Batch,
    episode_starts: Tensor,
    lstm: nn.LSTM,
) -> object:
    """Replace a recurrent policy's ``_process_sequence``."""
    if isinstance(lstm_states, _Batch):
        return lstm_states.call(lstm_states.run, features, lstm), None
    if not is_supported(lstm) or lstm.batch_first or (lstm.dropout and lstm.training) or lstm.bidirectional:
        return original(features, lstm_states, episode_starts, lstm)
    count = lstm_states[0].shape[1]
    steps, starts = features.reshape(count, -1, lstm.input_size).swapaxes(0, 1), episode_starts.reshape(count, -1)
    if len(steps) > 1 and starts[:, 1:].any():
        return original(features, lstm_states, episode_starts, lstm)
    hidden, cell = ((1.0 - starts[:, :1]) * state for state in lstm_states)
    if len(steps) > 1 or lstm.proj_size or not lstm.bias:
        outputs, states = lstm(steps, (hidden, cell))
        return outputs.transpose(0, 1).flatten(0, 1), states
    return _compute_lstm_step(lstm, steps[0], hidden, cell)


def _compute_lstm_step(lstm: nn.LSTM, inputs: Tensor, hiddens: Tensor, cells: Tensor) -> tuple[Tensor, States]:
    """The LSTM's equations, in operations that a graph can hold."""
    new = []
    for (w_input, w_hidden, b_input, b_hidden), hidden, cell in zip(lstm.all_weights, hiddens, cells, strict=True):
        gates = nn.functional.linear(inputs, w_input, b_input) + nn.functional.linear(hidden, w_hidden, b_hidden)
        input_gate, forget_gate, _, output_gate = gates.sigmoid().chunk(4, dim=1)
        cell = forget_gate * cell + input_gate * gates.chunk(4, dim=1)[2].tanh()
        inputs = output_gate * cell.tanh()
        new.append((inputs, cell))
    new_hiddens, new_cells = (th.stack(each) for each in zip(*new, strict=True))
    return inputs, (new_hiddens, new_cells)
