"""Every public name. Users import them from ``sb3_safe`` itself."""

from sb3_safe.algorithms.off_policy import SafeCrossQ, SafeDDPG, SafeDQN, SafeQRDQN, SafeSAC, SafeTD3, SafeTQC
from sb3_safe.algorithms.on_policy import SafeA2C, SafeMaskablePPO, SafePPO, SafeRecurrentPPO, SafeTRPO
from sb3_safe.buffers.frame_stack import FrameStackReplayBuffer
from sb3_safe.callbacks.adaptive_kl import AdaptiveKLCallback
from sb3_safe.callbacks.masks import OverlongEpisodeMaskCallback, SampleMaskCallback, ZeroAdvantageMaskCallback
from sb3_safe.callbacks.resume.callback import AutoResumeCallback
from sb3_safe.cli.overrides import parse_overrides
from sb3_safe.core.health import Fault, FaultWarning, Health, NumericalError
from sb3_safe.core.version import __version__
from sb3_safe.distributed.advantages import normalize_advantages
from sb3_safe.envs.gymnasium_vec_env import GymnasiumVecEnv
from sb3_safe.envs.subproc import SafeSubprocVecEnv
from sb3_safe.envs.wrappers import LengthBudget, PhysicsWatch

# The same classes under SB3's names.
ALGORITHMS = (
    *(PPO := SafePPO, A2C := SafeA2C, TRPO := SafeTRPO),
    *(MaskablePPO := SafeMaskablePPO, RecurrentPPO := SafeRecurrentPPO),
    *(DQN := SafeDQN, QRDQN := SafeQRDQN, DDPG := SafeDDPG, TD3 := SafeTD3),
    *(SAC := SafeSAC, TQC := SafeTQC, CrossQ := SafeCrossQ),
)

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "AdaptiveKLCallback",
    "AutoResumeCallback",
    "CrossQ",
    "Fault",
    "FaultWarning",
    "FrameStackReplayBuffer",
    "GymnasiumVecEnv",
    "Health",
    "LengthBudget",
    "MaskablePPO",
    "NumericalError",
    "OverlongEpisodeMaskCallback",
    "PhysicsWatch",
    "RecurrentPPO",
    "SafeA2C",
    "SafeCrossQ",
    "SafeDDPG",
    "SafeDQN",
    "SafeMaskablePPO",
    "SafePPO",
    "SafeQRDQN",
    "SafeRecurrentPPO",
    "SafeSAC",
    "SafeSubprocVecEnv",
    "SafeTD3",
    "SafeTQC",
    "SafeTRPO",
    "SampleMaskCallback",
    "ZeroAdvantageMaskCallback",
    "__version__",
    "normalize_advantages",
    "parse_overrides",
]
