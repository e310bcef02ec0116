"""``predict`` warns once of raw observations, and never of others. Any warning that a test does not expect fails it."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from tests.guards.helpers import build_model_with_few_updates
from tests.helpers import ALL, IMAGE, VECTOR, CallAt, Tracer, create_tracer_envs, get_messages

# These tests call predict without action masks or LSTM state.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:predict was called")


def make_scaled_env(name, mean, std):
    """Its last feature has this mean and std, and the others are standard normal."""

    def make_env():
        env = Tracer(action_space=create_tracer_envs(name).action_space)
        sample_observation = lambda _: env.np_random.normal([0, 0, 0, mean], [1, 1, 1, std])  # noqa: E731
        return gym.wrappers.TransformObservation(env, sample_observation, VECTOR)

    return make_vec_env(make_env, 2, seed=0)


def run_policy(model, env, step_count=40):
    observation = env.reset()
    for _ in range(step_count):
        observation = env.step(model.predict(observation)[0])[0]


@pytest.mark.parametrize("name", ALL)
def test_raw_inputs_are_reported_once_and_never_normalized(name):
    model = build_model_with_few_updates(name, VecNormalize(make_scaled_env(name, 112, 0.01))).learn(32)
    model.save("model")
    assert_only_raw_inputs_are_reported(model, name)
    assert_only_raw_inputs_are_reported(type(model).load("model"), name)


def assert_only_raw_inputs_are_reported(model, name):
    run_policy(model, model.normalized(make_scaled_env(name, 112, 0.01)))
    raw = np.array([0, 0, 0, 112.0])
    with pytest.warns(UserWarning, match=r"raw observations: observation\[3\] is 112.*model.normalized") as caught:
        actions = [model.predict(raw, deterministic=True)[0] for _ in range(3)]
    assert len(get_messages(caught, UserWarning)) == 1 and caught[0].filename == __file__
    np.testing.assert_allclose(actions[0], model.policy.predict(raw, deterministic=True)[0], atol=1e-5)


@pytest.mark.parametrize("frame_count", [1, 3])
@pytest.mark.parametrize(("mean", "std"), [(5, 0.1), (-2, 0), (0, 1e-3)])
def test_raw_inputs_below_clip_obs_are_detected_by_their_range(mean, std, frame_count):
    def stack_frames(env):
        return VecFrameStack(env, frame_count) if frame_count > 1 else env

    model = build_model_with_few_updates("PPO", stack_frames(VecNormalize(make_scaled_env("PPO", mean, std)))).learn(
        256
    )
    with pytest.warns(UserWarning, match=r"observation\[3\] stays between"):
        run_policy(model, stack_frames(make_scaled_env("PPO", mean, std)))


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 0), (1, 0), (5, 0.1), (0, 1e-3), (0.3, 0.3), (0, 1e4)])
def test_normalized_inputs_give_no_warning_at_any_scale(mean, std):
    model = build_model_with_few_updates("PPO", VecNormalize(make_scaled_env("PPO", mean, std))).learn(64)
    run_policy(model, model.normalized(make_scaled_env("PPO", mean, std)))
    run_policy(model.learn(32), model.env)
    model.learn(32)
    for value in [0.0] * 40 + [10.5]:
        model.predict(np.full(4, value))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "Hopper-v5"])
def test_real_envs_give_no_false_positive(env_id):
    model = build_model_with_few_updates(
        "PPO", VecNormalize(make_vec_env(env_id, 2, seed=0)), n_steps=128, batch_size=256
    ).learn(256)
    run_policy(model, model.normalized(make_vec_env(env_id, seed=1)))


def test_only_normalized_keys_are_checked():
    space = spaces.Dict(vector=VECTOR, other=VECTOR, image=IMAGE)
    model = build_model_with_few_updates(
        "PPO", VecNormalize(create_tracer_envs("PPO", observation_space=space), norm_obs_keys=["vector"])
    ).learn(32)
    observation = {"vector": np.zeros(4), "other": np.full(4, 500.0), "image": np.full(IMAGE.shape, 255, np.uint8)}
    model.predict(observation)
    with pytest.warns(UserWarning, match=r'observation\["vector"\]\[1\] is 500'):
        model.predict({**observation, "vector": [0, 500, 0, 0]})


def test_raw_pixels_are_reported():
    model = build_model_with_few_updates(
        "PPO", VecNormalize(create_tracer_envs("PPO", observation_space=IMAGE)), policy="MlpPolicy"
    ).learn(32)
    with pytest.warns(UserWarning, match="raw observations"):
        evaluate_policy(model, create_tracer_envs("PPO", observation_space=IMAGE), 1)


def test_raw_inputs_in_a_callback_are_reported():
    model = build_model_with_few_updates("SAC", VecNormalize(make_scaled_env("SAC", 112, 1)))
    with pytest.warns(UserWarning, match="raw observations"):
        model.learn(32, CallAt(10, lambda model: model.predict(model.env.get_original_obs())))


class ScalingWrapper(VecEnvWrapper):
    def reset(self):
        return 100 * self.venv.reset()

    def step_wait(self):
        observation, *rest = self.venv.step_wait()
        return 100 * observation, *rest


@pytest.mark.parametrize(
    "wrap",
    [lambda env: env, lambda env: VecNormalize(env, norm_obs=False), lambda env: ScalingWrapper(VecNormalize(env))],
)
def test_large_inputs_that_the_policy_was_trained_on_give_no_warning(wrap):
    warnings.filterwarnings("ignore", ".* saturates the network")
    model = build_model_with_few_updates("PPO", wrap(make_scaled_env("PPO", 112, 1))).learn(32)
    run_policy(model, model.env)
