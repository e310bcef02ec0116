import gymnasium as gym
import pytest
from stable_baselines3.common.monitor import Monitor

from sb3_safe import FaultWarning, PhysicsWatch
from sb3_safe.algorithms.runtime import get_runtime
from tests.guards.test_sub_envs import CONTAINERS
from tests.helpers import ThirdPartyVecEnv, Tracer, build_tiny_model


class DestabilizingWrapper(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps in (10, 20):
            self.unwrapped.data.qvel[:] = 1e12
        return self.env.step(action)


def make_unstable_cheetah():
    return Monitor(DestabilizingWrapper(gym.make("HalfCheetah-v5")))


@pytest.mark.parametrize(
    ("vec_env", "make_env"),
    [
        *((CONTAINERS[name], make_unstable_cheetah) for name in ("dummy", "subproc", "sync vector", "async vector")),
        (ThirdPartyVecEnv, lambda: PhysicsWatch(make_unstable_cheetah())),
    ],
)
def test_mujoco_internal_reset_is_a_fault(vec_env, make_env):
    env = vec_env([make_env])
    with pytest.warns(FaultWarning, match="physics from env 0 blew up.*qvel"):
        model = build_tiny_model("PPO", env, n_steps=32).learn(32)
    assert get_runtime(model).rollout.samples.left_out.nonzero()[0].tolist() == [9, 19]
    env.close()


def test_physics_faults_can_be_ignored():
    assert build_tiny_model("PPO", make_unstable_cheetah(), ignore_faults=("physics",)).learn(32).health.total == 0


def test_physics_watch_rejects_an_env_without_mujoco():
    with pytest.raises(TypeError, match="MjData"):
        PhysicsWatch(Tracer())
