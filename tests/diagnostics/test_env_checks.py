from contextlib import closing
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_safe import FaultWarning, SafeSubprocVecEnv
from tests.diagnostics.helpers import (
    DICT_ALGORITHMS,
    SCALAR_SPACE,
    ScriptedEnv,
    assert_one_message,
    create_envs,
    record_initial_steps,
    record_learn,
)
from tests.helpers import ALL, IMAGE, INF, NAN, OFF_POLICY, build_tiny_model, create_tracer_envs

BYTE_SPACE, PAIR_SPACE = spaces.Box(0, 255, (1,), np.uint8), spaces.Box(-INF, INF, (2,))
GAUSSIAN_ALGORITHMS = ["PPO", "A2C", "TRPO", "RecurrentPPO"]


def observe_large_value(step, rng):
    return [step / 10, 1e5 * rng.uniform(0.9, 1.1)]


class DividedBy255(VecEnvWrapper):
    """Scales the observations, but does not change their space."""

    def reset(self):
        return self.venv.reset() / 255

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = info["terminal_observation"] / 255
        return observations / 255, rewards, dones, infos


@pytest.mark.parametrize("name", ALL)
def test_healthy_run_gives_no_warning(name):
    assert record_initial_steps(name, create_tracer_envs(name), 64) == []


@pytest.mark.parametrize(
    ("name", "space"),
    [
        *((name, spaces.Discrete(3, start=-1)) for name in [*GAUSSIAN_ALGORITHMS, "MaskablePPO", "DQN", "QRDQN"]),
        *((name, spaces.MultiDiscrete([3, 3], start=[0, 1])) for name in [*GAUSSIAN_ALGORITHMS, "MaskablePPO"]),
    ],
)
def test_start_of_an_action_space_is_reported(name, space):
    assert_one_message(
        record_initial_steps(name, create_envs(name, action_space=space), 10),
        "ignores its start.* actions fall outside",
    )


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=1), spaces.Dict(cell=spaces.Discrete(3, start=1))])
def test_start_of_an_observation_space_is_reported(space):
    assert_one_message(
        record_initial_steps("PPO", create_envs("PPO", lambda *_: 1, space)), "observation.* ignores its start"
    )


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_box_of_integer_actions_is_reported(name):
    assert_one_message(
        record_initial_steps(name, create_envs(name, action_space=spaces.Box(-3, 3, (1,), int))),
        "action space declares dtype int",
    )


@pytest.mark.parametrize(
    ("name", "space"), list(product(["PPO", "RecurrentPPO", "SAC", "DQN"], [BYTE_SPACE, spaces.Dict(level=BYTE_SPACE)]))
)
def test_fractions_in_an_integer_space_are_reported(name, space):
    messages = record_initial_steps(name, create_envs(name, lambda step, _: [step / 11], space))
    assert_one_message(messages, r"observation.*\[0\] went from 0[.\d]* to 0\.\d+, but its space declares dtype uint8")


@pytest.mark.parametrize(
    ("env", "pattern"),
    [
        (lambda: create_envs("SAC", lambda step, _: [-step], BYTE_SPACE), "from -10 to -1.* uint8"),
        (lambda: create_envs("SAC", lambda _, rng: rng.random(IMAGE.shape), IMAGE), "observation went from .* uint8"),
        (
            lambda: VecNormalize(create_envs("SAC", lambda step, _: [2.0**31 + step], SCALAR_SPACE)),
            "float32.* dtype=np.float64",
        ),
        (lambda: DividedBy255(create_envs("SAC", lambda step, _: [step], BYTE_SPACE)), "uint8"),
        (lambda: VecFrameStack(DividedBy255(create_envs("SAC", lambda step, _: [step], BYTE_SPACE)), 2), "uint8"),
    ],
    ids=["wrapped around", "image", "timestamp", "cast by the buffer", "cast by the frame stack"],
)
def test_other_values_that_a_cast_destroys_are_reported(env, pattern):
    assert_one_message(record_initial_steps("SAC", env(), buffer_size=40), pattern)


@pytest.mark.parametrize("vec_env_class", [SubprocVecEnv, SafeSubprocVecEnv])
def test_destructive_dtype_is_reported_in_workers_too(vec_env_class):
    with closing(
        create_envs(
            "PPO", lambda step, _: [step / 11], BYTE_SPACE, vec_env_class=lambda env_fns: vec_env_class(env_fns, "fork")
        )
    ) as env:
        assert_one_message(record_initial_steps("PPO", env), "went from 0 to 0.[89].* uint8")


def test_frame_stack_that_truncates_normalized_integers_is_reported():
    env = VecFrameStack(VecNormalize(create_envs("PPO", lambda step, _: [step], spaces.Box(0, 10, (1,), int))), 2)
    assert_one_message(record_initial_steps("PPO", env), "declares dtype int")


@pytest.mark.parametrize(
    ("observe", "space"),
    [
        (lambda step, _: [float(step)], BYTE_SPACE),
        (lambda _, rng: 255 * rng.random(IMAGE.shape), IMAGE),
        (lambda _, rng: [1 + 1e-12 * rng.random()], SCALAR_SPACE),
    ],
    ids=["whole numbers", "grey levels", "rounding"],
)
def test_cast_that_loses_little_gives_no_warning(observe, space):
    assert record_initial_steps("SAC", create_envs("SAC", observe, space), buffer_size=40) == []


@pytest.mark.parametrize("space", [PAIR_SPACE, spaces.Dict(state=PAIR_SPACE)], ids=["box", "dict"])
@pytest.mark.parametrize("name", DICT_ALGORITHMS)
def test_observation_that_saturates_the_network_is_reported(name, space):
    messages = record_initial_steps(name, create_envs(name, observe_large_value, space))
    assert_one_message(messages, r"observation.*\[1\] reached .* in 32 of the first 32 samples.* VecNormalize")


def test_tanh_saturates_sooner_than_relu():
    assert_one_message(
        record_initial_steps("PPO", create_envs("PPO", lambda step, _: [300 + step])), "above 100 .* saturates"
    )
    assert record_initial_steps("SAC", create_envs("SAC", lambda step, _: [300 + step])) == []


def test_large_observations_give_no_warning_if_they_are_rescaled():
    class Scaled(FlattenExtractor):
        def forward(self, observations):
            return observations / 1e5

    assert (
        record_initial_steps(
            "PPO",
            create_envs("PPO", observe_large_value, PAIR_SPACE),
            policy_kwargs={"features_extractor_class": Scaled},
        )
        == []
    )
    assert record_initial_steps("CrossQ", create_envs("CrossQ", observe_large_value, PAIR_SPACE)) == []
    assert record_initial_steps("PPO", create_envs("PPO", lambda *_: np.full(IMAGE.shape, 250), IMAGE)) == []
    for name in ("PPO", "SAC"):
        assert (
            record_initial_steps(
                name, VecNormalize(create_envs(name, observe_large_value, PAIR_SPACE, reward=lambda _: 1e5))
            )
            == []
        )


def test_key_that_is_excluded_from_the_normalization_is_reported():
    env = VecNormalize(
        create_envs("SAC", observe_large_value, spaces.Dict(a=PAIR_SPACE, b=PAIR_SPACE)), norm_obs_keys=["a"]
    )
    assert_one_message(record_initial_steps("SAC", env), r'observation\["b"\]\[1\]')


@pytest.mark.parametrize("name", ALL)
def test_large_rewards_are_reported(name):
    assert_one_message(
        record_initial_steps(name, create_envs(name, reward=lambda _: -1e5)),
        r"rewards .* mean absolute value of 1e\+05",
    )


def test_large_bonus_that_is_rare_gives_no_warning():
    assert record_initial_steps("SAC", create_envs("SAC", reward=lambda step: 1000 * (step % 10 == 0)), 128) == []


@pytest.mark.parametrize(("low", "high", "nearest"), [(5, 35, 5), (-35, -5, -5)])
@pytest.mark.parametrize("name", GAUSSIAN_ALGORITHMS)
def test_bounds_out_of_a_gaussians_reach_are_reported(name, low, high, nearest):
    env = create_envs(name, action_space=spaces.Box(np.float32([-1, low]), np.float32([1, high])))
    assert_one_message(
        record_initial_steps(name, env), rf"action\[1\] has the bounds .* clipped to {nearest} in 30 of .*RescaleAction"
    )


@pytest.mark.parametrize(
    ("name", "low", "settings"),
    [
        ("PPO", 0, {}),
        ("PPO", 1, {}),
        ("PPO", 5, {"policy_kwargs": {"log_std_init": 2}}),
        ("PPO", 5, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("SAC", 5, {}),
    ],
)
def test_bounds_within_reach_give_no_warning(name, low, settings):
    assert record_initial_steps(name, create_envs(name, action_space=spaces.Box(low, 35, (1,))), **settings) == []


def test_large_elements_among_many_small_ones_give_no_warning():
    """As in Humanoid, a few of several hundred elements are forces."""
    env = create_envs(
        "PPO", lambda _, rng: rng.normal(size=348) + 400 * (np.arange(348) < 4), spaces.Box(-INF, INF, (348,))
    )
    assert record_initial_steps("PPO", env) == []


def test_samples_accumulate_over_short_calls_and_restart_in_another_env():
    model = build_tiny_model("A2C", create_envs("A2C"), n_steps=4).learn(64)
    model.set_env(create_envs("A2C", lambda *_: [1e5]))
    messages = [message for _ in range(4) for message in record_learn(model, 8, reset_num_timesteps=False)]
    assert_one_message(messages, "in 32 of the first 32 samples")


def test_sampling_covers_one_env_and_ends_after_the_initial_steps():
    env, patched_counts = create_envs("PPO", env_count=64), []

    def count_patched_envs(*_):
        patched_counts.append(sum("step" in vars(each) for each in env.envs))
        return True

    build_tiny_model("PPO", env, n_steps=80, batch_size=5120, n_epochs=1).learn(5120, count_patched_envs)
    assert patched_counts == [1] * 64 + [0] * 16


def observe_image(max_value):
    return lambda _, rng: max_value * (rng.random(IMAGE.shape) < 0.1).astype(np.uint8)


@pytest.mark.parametrize(("name", "space"), [("A2C", IMAGE), ("DQN", IMAGE), ("SAC", spaces.Dict(map=IMAGE))])
def test_binary_image_is_reported(name, space):
    messages = record_initial_steps(name, create_envs(name, observe_image(1), space, env_count=8), 128)
    assert_one_message(messages, "image observation.* no pixel above 1 .* 255")


@pytest.mark.parametrize(("max_value", "normalize_images"), [(255, True), (10, True), (1, False)])
def test_image_in_a_suitable_range_gives_no_warning(max_value, normalize_images):
    env = create_envs("DQN", observe_image(max_value), IMAGE, env_count=8)
    assert record_initial_steps("DQN", env, 128, policy_kwargs={"normalize_images": normalize_images}) == []


@pytest.mark.parametrize(
    ("name", "space", "wrapper"),
    [
        ("A2C", SCALAR_SPACE, VecNormalize),
        ("TD3", spaces.Dict(a=SCALAR_SPACE), None),
        ("DQN", spaces.Discrete(4), None),
    ],
)
def test_constant_observation_is_reported(name, space, wrapper):
    env = create_envs(name, lambda *_: 2 if isinstance(space, spaces.Discrete) else [2], space, env_count=4)
    assert_one_message(record_initial_steps(name, wrapper(env) if wrapper else env, 256), "observation was constant")


@pytest.mark.parametrize(
    "arguments",
    [
        {"observe": lambda *_: [1.0], "length": 1},
        {"observe": lambda *_: 0, "space": spaces.Discrete(1)},
        {"observe": lambda step, _: [1.0, step == 9], "space": PAIR_SPACE},
    ],
    ids=["bandit", "single state", "rare change"],
)
def test_intended_constant_observation_gives_no_warning(arguments):
    assert record_initial_steps("DQN", create_envs("DQN", env_count=4, **arguments), 256) == []


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
@pytest.mark.parametrize(
    ("observe", "space", "pattern"),
    [
        (lambda step, _: step, spaces.Discrete(10), r"observation is 10, .* from 0 to 9"),
        (lambda step, _: [0, 3 - step], spaces.MultiDiscrete([2, 4]), r"observation\[1\] is -\d"),
        (lambda step, _: step, spaces.Dict(cell=spaces.Discrete(5)), r'observation\["cell"\] is [5-9]'),
    ],
    ids=["last observation", "negative", "dict"],
)
def test_discrete_observation_out_of_range_is_named_in_the_error(name, observe, space, pattern):
    with pytest.raises(ValueError, match=pattern):
        build_tiny_model(name, create_envs(name, observe, space)).learn(64)


class OldStep(ScriptedEnv):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, truncated, info


class OldResetResult(ScriptedEnv):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class OldResetSignature(ScriptedEnv):
    def reset(self):
        return super().reset()[0]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize(
    ("env_class", "pattern"),
    [(OldStep, "step returned 4 values"), (OldResetResult, "reset has the old"), (OldResetSignature, "seed=None")],
)
def test_old_gym_api_is_named_in_the_error(name, env_class, pattern):
    with pytest.raises(ValueError, match=pattern):
        build_tiny_model(name, env_class(name)).learn(32)


def test_old_gym_api_is_named_in_the_error_of_a_worker():
    with (
        closing(SafeSubprocVecEnv([lambda: OldStep("PPO")], "fork")) as env,
        pytest.raises(ValueError, match="4 values"),
    ):
        build_tiny_model("PPO", env, on_fault="raise").learn(32)


def test_reset_result_that_unpacks_by_accident_is_reported():
    env = OldResetResult("PPO", lambda step, _: [step, 0.5], PAIR_SPACE)
    assert_one_message(record_initial_steps("PPO", env), r"reset returned .*0\.5.* as its info")


def test_unrelated_unpacking_error_is_unchanged():
    def observe(step, _):
        _, _, _, _, _ = range(4 if step else 5)
        return [0.0]

    with pytest.raises(ValueError, match=r"^not enough values"):
        build_tiny_model("PPO", create_envs("PPO", observe)).learn(32)


class Negate(gym.ObservationWrapper):
    def observation(self, observation):
        return -observation


class AddNoise(Negate):
    pass


def rescale_actions(env):
    return gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))


def create_workers(env_fns):
    return SubprocVecEnv(env_fns, "fork")


@pytest.mark.parametrize(
    ("name", "vec_env_class", "training_wrapper", "evaluation_wrapper", "missing_name"),
    [
        ("PPO", DummyVecEnv, Negate, gym.Wrapper, "Negate"),
        ("SAC", DummyVecEnv, lambda env: Negate(rescale_actions(env)), Negate, "RescaleAction"),
        ("DQN", create_workers, Negate, gym.Wrapper, "Negate"),
        ("DQN", create_workers, Negate, Negate, None),
        ("PPO", DummyVecEnv, AddNoise, gym.Wrapper, None),
        ("PPO", DummyVecEnv, lambda env: gym.wrappers.ClipReward(env, 0, 1), gym.Wrapper, None),
    ],
)
def test_evaluation_env_needs_the_observation_and_action_wrappers(
    name, vec_env_class, training_wrapper, evaluation_wrapper, missing_name
):
    callback = EvalCallback(create_envs(name, wrapper=evaluation_wrapper), eval_freq=16, n_eval_episodes=1, verbose=0)
    with closing(create_envs(name, wrapper=training_wrapper, vec_env_class=vec_env_class)) as env:
        messages = [
            text
            for text in record_learn(build_tiny_model(name, env), 32, callback)
            if "not of the same type" not in text
        ]
    if missing_name is None:
        assert messages == []
    else:
        assert_one_message(messages, f"EvalCallback lacks {missing_name}, which")


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"observe": lambda step, _: [NAN if step == 7 else step]}, "observation fault occurred at step 7 of 8"),
        ({"reward": lambda step: NAN if step % 4 == 0 else step % 3}, "reward fault occurred at step 4 of"),
        ({"observe": lambda step, rng: [NAN if step and rng.random() < 0.1 else step]}, None),
    ],
    ids=["observation", "reward", "random"],
)
def test_fault_at_the_same_step_of_each_episode_is_reported(name, arguments, pattern):
    model = build_tiny_model(
        name, create_envs(name, **arguments), **({"gradient_steps": 0} if name in OFF_POLICY else {})
    )
    with pytest.warns((FaultWarning, UserWarning)) as records:
        model.learn(160)
    messages = [str(record.message) for record in records if "missing value" in str(record.message)]
    if pattern is None:
        assert messages == []
    else:
        assert_one_message(messages, pattern)


def test_evaluation_env_from_model_normalized_is_complete():
    model = build_tiny_model("PPO", create_envs("PPO", wrapper=gym.wrappers.NormalizeObservation))
    callback = EvalCallback(model.normalized(create_envs("PPO")), eval_freq=16, verbose=0)
    assert not any("lacks" in message for message in record_learn(model, 32, callback))
