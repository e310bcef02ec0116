import gc
import tracemalloc
import warnings

import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_safe import FaultWarning, Health, NumericalError
from sb3_safe.compat.patching import Patches
from sb3_safe.guards.env import EnvGuard
from sb3_safe.guards.env_recovery import FaultReporter
from tests.helpers import NAN, Tracer, build_tiny_model, create_tracer_envs, get_messages, get_origins


def make_faulty_env():
    return create_tracer_envs("PPO", {}, {"faults": {5: {"obs": NAN}, 9: {"obs": NAN}}})


def test_fault_is_reported_once_and_then_counted():
    model = build_tiny_model("PPO", make_faulty_env())
    with pytest.warns(FaultWarning) as caught:
        model.learn(32, log_interval=None)
    assert len(get_messages(caught)) == 1
    assert get_messages(caught)[0].startswith(
        "observation[3] from env 1 is nan at timestep 10 (step 5 of its episode)."
    )
    assert model.health.counts == {"observation": 2}
    assert model.health.get_log_values() == {"safety/faults": 2, "safety/observation_faults": 2}


def test_fault_record_holds_the_last_observation_and_action():
    env = make_faulty_env()
    with pytest.warns(FaultWarning):
        fault = build_tiny_model("PPO", env).learn(32).health.recent[0]
    assert (fault.kind, fault.env, fault.timestep) == ("observation", 1, 10)
    assert get_origins([fault.observation]) == [(1, 4, 1)]
    assert np.array_equal(fault.action, env.envs[1].unwrapped.actions[4])


def test_raise_mode_stops_at_the_first_fault_with_the_same_text():
    with pytest.warns(FaultWarning) as caught:
        build_tiny_model("PPO", make_faulty_env()).learn(32)
    model = build_tiny_model("PPO", make_faulty_env(), on_fault="raise")
    with pytest.raises(NumericalError) as error:
        model.learn(32)
    assert get_messages(caught)[0].startswith(str(error.value)) and model.health.total == 1


@pytest.mark.parametrize("settings", [{"on_fault": "ignore"}, {"ignore_faults": ("rewards",)}, {"fast": "no"}])
def test_invalid_setting_is_rejected_by_the_constructor_and_by_load(settings):
    model = build_tiny_model("PPO")
    model.save("model")
    for create_model in (lambda: build_tiny_model("PPO", **settings), lambda: type(model).load("model", **settings)):
        with pytest.raises(ValueError, match=next(iter(settings))):
            create_model()


def test_memory_use_is_constant_over_many_faults():
    env = DummyVecEnv([lambda: Tracer(faults=lambda step: {"reward": NAN} if step % 2 else {})])
    env.envs[0].actions = type("Sink", (), {"append": id})
    health, actions = Health(), np.zeros((1, 2), np.float32)
    with Patches() as patches, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        EnvGuard(env, FaultReporter(health), int).attach(patches)
        env.reset()
        tracemalloc.start()
        sizes = []
        for _ in range(2):
            for _ in range(1500):
                env.step(actions)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert health.total == 1500 and sizes[1] - sizes[0] < 10_000
