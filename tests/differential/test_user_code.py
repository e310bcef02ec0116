"""The user's code runs exactly when and as often as in SB3, and what it changes takes effect as soon."""

import copy
import functools
import sys

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common import distributions, policies
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from tests.differential.harness import assert_same_results, get_timestep_count
from tests.helpers import ALL, DISCRETE, OFF_POLICY, CallAt, create_tracer_envs, get_sb3_class


class LoggingExtractor(BaseFeaturesExtractor):
    """Logs each forward and backward pass."""

    def __init__(self, space, seen):
        super().__init__(space, 4)
        self.linear, self.log_call = nn.Linear(4, 4), lambda *numbers: seen().append(numbers)

    def forward(self, x):
        self.log_call(len(x), self.training, th.is_grad_enabled())
        y = self.linear(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: self.log_call(len(gradient), -1, -1))
        return y


def get_logging_extractor_kwargs(side):
    return {"features_extractor_class": LoggingExtractor, "features_extractor_kwargs": {"seen": lambda: side.seen}}


@pytest.mark.parametrize("name", ALL)
def test_extractor_and_schedule_run_in_sb3s_order(name):
    def run_script(side):
        def get_learning_rate(progress):
            side.seen.append((progress, -2, -2))
            return 1e-3

        # With more steps, rounding decides when conjugate gradient stops.
        settings = {"gradient_steps": 2} if name in OFF_POLICY else {"cg_max_steps": 3} if name == "TRPO" else {}
        model = side.build(
            name, policy_kwargs=get_logging_extractor_kwargs(side), learning_rate=get_learning_rate, **settings
        )
        extractor = next(each for each in model.policy.modules() if isinstance(each, LoggingExtractor))
        extractor.register_forward_hook(lambda *_: side.seen.append((model._n_updates, -3, -3)))
        model.learn(get_timestep_count(name))

    assert_same_results(
        run_script, ["acting"] + ["update"] * (name != "RecurrentPPO"), 0.1 if name in ("TRPO", "CrossQ") else 1e-3
    )


def test_target_kl_stop_runs_no_backward_pass():
    def run_script(side):
        model = side.build(
            "PPO", policy_kwargs=get_logging_extractor_kwargs(side), target_kl=1e-4, n_epochs=10, learning_rate=5e-3
        )
        assert model.learn(512)._n_updates < 160

    assert_same_results(run_script)


PATCHES = {
    "a torch layer": (nn.Tanh, "forward", lambda _: lambda self, x: x.sin()),
    "a torch function": (nn.functional, "linear", lambda linear: lambda *args: linear(*args) / 2),
    "a torch distribution": (th.distributions.Normal, "rsample", lambda draw: lambda self: draw(self) / 2),
    "an SB3 distribution": (distributions.DiagGaussianDistribution, "sample", lambda _: lambda self: self.mode()),
    "an SB3 helper": (policies, "preprocess_obs", lambda prepare: lambda *args, **kwargs: prepare(*args, **kwargs) * 3),
    "an SB3 constant": (sb3.sac.policies, "LOG_STD_MAX", lambda _: -1),
    "the clipping": (nn.utils, "clip_grad_norm_", lambda clip: lambda weights, _: clip(weights, 0.01)),
    "the averaging": (sb3.sac.sac, "polyak_update", lambda move: lambda *args: move(*args[:2], 0.5)),
    "Adam": (th.optim.Adam, "step", lambda step: functools.wraps(step)(lambda self: step(self) or step(self))),
    "a buffer": (RolloutBuffer, "add", lambda add: lambda self, o, a, reward, *rest: add(self, o, a, -reward, *rest)),
    "a replay buffer": (ReplayBuffer, "sample", lambda sample: lambda self, size, env: sample(self, size // 2, env)),
    "the mode": (nn.Module, "train", lambda train: lambda self, mode=True: np.random.rand() and train(self, mode)),
}


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_library_patch_during_rollout_takes_effect(name, patch):
    owner, attribute, replace = PATCHES[patch]

    def run_script(side):
        with pytest.MonkeyPatch.context() as patches:
            change = CallAt(41, lambda _: patches.setattr(owner, attribute, replace(getattr(owner, attribute))))
            side.build(name, policy_kwargs={"activation_fn": nn.Tanh}).learn(128, change)

    assert_same_results(run_script, ["acting"])


class SeparateNetworks(nn.Module):
    """A user-defined replacement for MlpExtractor, as in SB3's manual."""

    latent_dim_pi = latent_dim_vf = 6

    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(4, 6), nn.Linear(4, 6)

    def forward(self, features):
        return self.forward_actor(features), self.forward_critic(features)

    def forward_actor(self, features):
        return self.actor(features).tanh()

    def forward_critic(self, features):
        return self.critic(features.detach()).tanh()


class SeparateNetworksPolicy(policies.ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = SeparateNetworks()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("has_custom_extractor", [False, True])
def test_policy_with_custom_mlp_extractor_is_captured(shared, has_custom_extractor):
    def run_script(side):
        kwargs = {
            "share_features_extractor": shared,
            **(get_logging_extractor_kwargs(side) if has_custom_extractor else {}),
        }
        side.build("PPO", policy=SeparateNetworksPolicy, policy_kwargs=kwargs).learn(256)

    assert_same_results(run_script)


def test_user_defined_q_network_is_an_eager_node():
    class Dueling(QNetwork):
        def forward(self, obs):
            q_values = super().forward(obs)
            return q_values - q_values.mean(dim=1, keepdim=True) / 2

    class Policy(DQNPolicy):
        def make_q_net(self):
            return Dueling(**self._update_features_extractor(self.net_args, features_extractor=None))

    assert_same_results(lambda side: side.build("DQN", policy=Policy).learn(128), ["update"])


def test_weight_shared_by_graph_and_eager_node_gets_one_gradient():
    def run_script(side):
        model = side.build("PPO", policy_kwargs={**get_logging_extractor_kwargs(side), "net_arch": [4]})
        tied = model.policy.features_extractor.linear.weight = model.policy.mlp_extractor.policy_net[0].weight
        tied.register_hook(lambda gradient: side.seen.append((gradient.norm().item(), 0, 0)))
        model.learn(256)

    assert_same_results(run_script)


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN", "SAC"])
def test_optimizer_over_a_subset_of_the_weights_matches_sb3(name):
    def run_script(side):
        model = side.build(name)
        owner = model.critic if name == "SAC" else model.policy
        owner.optimizer = th.optim.Adam(owner.optimizer.param_groups[0]["params"][1:], eps=1e-3)
        model.learn(get_timestep_count(name))
        side.seen += [each.grad.norm().item() for each in owner.parameters() if each.grad is not None]

    assert_same_results(run_script)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_outputs_do_not_alias_graph_memory(name):
    def run_script(side):
        def store_outputs(names, _):
            owner = getattr(model, "actor", model.policy)
            if model.num_timesteps > 10:
                outputs.append([names["actions"], owner.action_dist.distribution.loc.detach()])
            return True

        model, outputs = side.build(name), []
        model.learn(128, store_outputs)
        side.seen += [np.array([np.asarray(each) for each in row]) for row in outputs]

    assert_same_results(run_script)


@pytest.mark.parametrize("method", ["forward", "predict_values", "_predict", "set_training_mode", "predict"])
def test_method_assigned_during_learn_stays_unpatched(method):
    def run_script(side):
        def wrap_method(model):
            original = getattr(model.policy, method)
            setattr(model.policy, method, lambda *args, **kwargs: side.seen.append(1) or original(*args, **kwargs))

        model = side.build("PPO", create_tracer_envs("PPO", action_space=DISCRETE)).learn(128, CallAt(30, wrap_method))
        model.learn(64).predict(np.ones(4))
        assert [key for key in vars(model.policy) if callable(getattr(type(model.policy), key, None))] == [method]

    assert_same_results(run_script, ["acting"])


@pytest.mark.parametrize("name", ["PPO", "A2C", "TRPO", "DQN", "TD3", "CrossQ"])
@pytest.mark.parametrize("where", ["parent", "instance"])
def test_train_assigned_after_construction_runs_eagerly(name, where):
    original = get_sb3_class(name).train

    def run_script(side):
        def train(model, *args, **kwargs):
            side.seen.append(model.num_timesteps)
            original(model, *args, **kwargs)

        model = side.build(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                *(
                    (get_sb3_class(name), "train", train)
                    if where == "parent"
                    else (model, "train", functools.partial(train, model))
                )
            )
            model.learn(64)

    assert not assert_same_results(run_script, [], 0.1 if name in ("TRPO", "CrossQ") else 1e-3).launch_counts["update"]


def test_extractor_error_during_capture_propagates_once():
    def run_script(side):
        def log_call(*numbers):
            side.seen.append(numbers)
            if len(side.seen) == 9:
                raise KeyError("The simulator is gone.")

        model = side.build("PPO", policy_kwargs=get_logging_extractor_kwargs(side))
        model.policy.features_extractor.log_call = log_call
        with pytest.raises(KeyError):
            model.learn(64)
        model.learn(256)

    assert_same_results(run_script)


def test_policy_copied_during_learn_is_captured():
    def run_script(side):
        model, copies = side.build("PPO"), []
        model.learn(32, CallAt(5, lambda model: copies.append(copy.deepcopy(model.policy))))
        model.policy = copies[0]
        side.launch_counts.clear()
        model.learn(128)

    assert_same_results(run_script)


def test_debugger_disables_capture():
    def run_script(side):
        sys.settrace(lambda *_: None)
        try:
            side.build("PPO").learn(96)
        finally:
            sys.settrace(previous)

    previous = sys.gettrace()
    assert not assert_same_results(run_script, []).launch_counts


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("scripted", [True, False], ids=["script", "compile"])
def test_scripted_or_compiled_layer_follows_training_mode(scripted):
    if scripted and not hasattr(th.jit, "script"):
        pytest.skip("This torch has no TorchScript.")
    compile_module = th.jit.script if scripted else functools.partial(th.compile, backend="eager")

    def run_script(side):
        model = side.build("PPO", policy_kwargs={"activation_fn": nn.Dropout})
        model.policy.mlp_extractor.policy_net = compile_module(model.policy.mlp_extractor.policy_net)
        model.learn(128)

    validate = th.distributions.Distribution._validate_args
    try:
        assert_same_results(run_script, ["update"] * scripted)
    finally:
        # torch.compile has disabled the validation.
        th.distributions.Distribution.set_default_validate_args(validate)


def test_external_head_in_policy_optimizer_matches_sb3():
    def run_script(side):
        def train_head(model):
            head(th.ones(4)).square().sum().backward()
            th.optim.SGD(head.parameters(), 0.01).step()
            side.seen.append(head.bias.item())

        model, head = side.build("PPO"), nn.Linear(4, 1)
        model.policy.optimizer.add_param_group({"params": list(head.parameters())})
        model.learn(256, CallAt("rollout_end", train_head))

    assert_same_results(run_script)


def test_optimizer_that_replaces_weight_memory_matches_sb3():
    class ReplacingOptimizer(th.optim.SGD):
        def __init__(self, parameters, lr, eps):
            super().__init__(parameters, lr)

        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data = each.data - 0.01 * each.grad

    assert_same_results(
        lambda side: side.build("SAC", policy_kwargs={"optimizer_class": ReplacingOptimizer}).learn(128), []
    )
