"""Game scores from ALE's ``AtariVectorEnv``, which clips rewards and may end an episode at each lost life."""

from __future__ import annotations

import inspect
import re
import sys
import warnings
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

# ALE accepts reset_mask in earlier versions too, but this is the first that is tested with it.
_MIN_RESET_MASK_VERSION = (0, 12, 1)
_MAKE_VEC_ADVICE = 'Create it with gymnasium.make_vec("ALE/<Game>-v5", ...), which records its arguments.'


def is_atari_env(base_env: VectorEnv) -> bool:
    """Return whether ``base_env`` is an ``AtariVectorEnv``, without importing ``ale_py``."""
    module = sys.modules.get("ale_py.vector_env")
    return module is not None and isinstance(base_env, module.AtariVectorEnv)


def supports_atari_reset_mask(base_env: VectorEnv) -> bool:
    """Return whether ``base_env`` is ALE's own class, in a version that can reset a subset of its games."""
    if type(base_env).__module__ != "ale_py.vector_env":
        return False
    version = tuple(map(int, re.findall(r"\d+", sys.modules["ale_py"].__version__)[:3]))
    return version >= _MIN_RESET_MASK_VERSION


class ScoreRecordingInterface:
    """Replaces ``AtariVectorEnv.ale``. It records each reward, and then clips it if the env is configured to.

    :param interface: An ``ALEVectorInterface`` with ``reward_clipping=False``
    :param clip_rewards: The env's own ``reward_clipping``
    :ivar raw_rewards: The change in each game's score at the last step
    """

    def __init__(self, interface: Any, clip_rewards: bool) -> None:
        self._interface, self._clip_rewards = interface, clip_rewards
        self.raw_rewards = np.zeros(0)

    def recv(self) -> tuple[Any, ...]:
        observations, self.raw_rewards, *other_outputs = self._interface.recv()
        rewards = self.raw_rewards.clip(-1, 1) if self._clip_rewards else self.raw_rewards.copy()
        return observations, rewards, *other_outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_interface"), name)


def _install_score_recorder(atari_env: Any) -> ScoreRecordingInterface | None:
    """Make the unclipped rewards of ``atari_env`` readable, or return None if its arguments are unknown."""
    if isinstance(atari_env.ale, ScoreRecordingInterface):
        return atari_env.ale
    if atari_env.spec is None or type(atari_env).__module__ != "ale_py.vector_env":
        return None
    parameters = inspect.signature(type(atari_env)).parameters
    arguments = {name: atari_env.spec.kwargs.get(name, parameter.default) for name, parameter in parameters.items()}
    interface = atari_env.ale
    if arguments["reward_clipping"] or arguments["episodic_life"]:
        # ALE's episodic_life restarts the game at the first lost life. Its life_loss_info ends the episode and
        # continues the game, as SB3's EpisodicLifeEnv does.
        overrides = {
            "num_envs": atari_env.num_envs,
            "reward_clipping": False,
            "episodic_life": False,
            "life_loss_info": arguments["life_loss_info"] or arguments["episodic_life"],
        }
        interface = type(atari_env)(**arguments | overrides).ale
    atari_env.ale = ScoreRecordingInterface(interface, arguments["reward_clipping"])
    return atari_env.ale


class AtariGames:
    """Tracks the lives and frame numbers of the games in an ``AtariVectorEnv``.

    :param atari_env: The env without its wrappers
    :ivar recorder: The source of unclipped rewards, or None if the env's arguments are unknown
    """

    def __init__(self, atari_env: Any) -> None:
        if atari_env.batch_size != atari_env.num_envs:
            raise ValueError(
                f"AtariVectorEnv has batch_size={atari_env.batch_size} and num_envs={atari_env.num_envs}, but SB3 "
                "steps all envs together. Omit batch_size."
            )
        self.recorder = _install_score_recorder(atari_env)
        self._lives = np.zeros(atari_env.num_envs, int)
        self._frame_numbers = np.zeros(atari_env.num_envs, int)
        self._life_losses = np.zeros(atari_env.num_envs, bool)
        # Without the env's arguments, the first lost life shows whether episodic_life is set.
        self._continues_after_life_loss = True if self.recorder else None
        self._may_clip_scores = self.recorder is None

    def record_reset(self, indices: list[int], infos: list[dict[str, Any]]) -> None:
        """Record the start of a new game in the envs at ``indices``.

        :param indices: The envs that were reset
        :param infos: The reset's infos, for all envs
        """
        for index in indices:
            self._lives[index] = infos[index]["lives"]
            self._frame_numbers[index] = infos[index]["episode_frame_number"]
        self._life_losses[indices] = False

    def classify_step(self, terminations: np.ndarray, infos: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks: the envs that lost a life and continue, and those that restarted instead of continuing.

        ALE does not report whether a lost life also ended the game, as at the frame limit. The next step shows it.

        :param terminations: The env's own flags at this step
        :param infos: One dict per env, with ``lives`` and ``episode_frame_number``
        """
        lives = np.array([info["lives"] for info in infos])
        frame_numbers = np.array([info["episode_frame_number"] for info in infos])
        has_advanced = frame_numbers > self._frame_numbers
        restarts = self._life_losses & ~has_advanced & ~terminations
        if self._continues_after_life_loss is None and self._life_losses.any():
            self._continues_after_life_loss = not restarts.any()
            if restarts.any():
                warnings.warn(
                    "AtariVectorEnv(episodic_life=True) restarts the game at the first lost life, so "
                    f"rollout/ep_rew_mean is the score of one life. {_MAKE_VEC_ADVICE}",
                    stacklevel=2,
                )
        self._life_losses = terminations & has_advanced & (lives > 0) & (lives < self._lives)
        if self._continues_after_life_loss is False:
            self._life_losses[:] = False
        self._lives, self._frame_numbers = lives, frame_numbers
        return self._life_losses.copy(), restarts

    def check_scores(self, rewards: np.ndarray, final_scores: np.ndarray) -> None:
        """Warn once if a game ends with a score that may be a sum of clipped rewards.

        :param rewards: The rewards of this step
        :param final_scores: The returns of the games that ended at this step
        """
        if not self._may_clip_scores:
            return
        if np.abs(rewards).max() > 1:
            self._may_clip_scores = False
        elif final_scores.any():
            self._may_clip_scores = False
            warnings.warn(
                "This AtariVectorEnv has returned no reward outside [-1, 1]. If it has reward_clipping=True, which is "
                f"the default, the logged episode returns are not the game's scores. {_MAKE_VEC_ADVICE}",
                stacklevel=2,
            )
