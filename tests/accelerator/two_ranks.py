"""Two ranks on the mock device, which gloo does not support, and which has no float64."""

from sb3_safe import SafePPO
from tests.accelerator.device import DEVICE_NAME, cast_observations, state
from tests.distributed.cases import RANK, build_model, gather_from_ranks, has_identical_weights
from tests.helpers import create_tracer_envs


def get_step_devices(model):
    return {each["step"].device.type for each in model.policy.optimizer.state.values()}


env = cast_observations(create_tracer_envs("PPO"))
model = build_model(env, device=DEVICE_NAME).learn(64)
for each in model.policy.optimizer.state.values():
    # load puts the step counter on the device, and Adam itself puts it on the CPU.
    each["step"] = each["step"].to(DEVICE_NAME if RANK else "cpu")
assert (
    has_identical_weights(model.learn(64))
    and gather_from_ranks(get_step_devices(model)) == [get_step_devices(model)] * 2
)

model.save("model")
state.is_mps = True
for settings in ({"fast": False}, {}):
    # Only rank 0 has any state, as after a restart.
    loaded = SafePPO.load("model", env, DEVICE_NAME, **settings)
    if RANK:
        loaded.policy.optimizer.state.clear()
    assert (
        has_identical_weights(loaded.learn(64))
        and gather_from_ranks(get_step_devices(loaded)) == [get_step_devices(loaded)] * 2
    )
print("Rank", RANK, "is done.")
