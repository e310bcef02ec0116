"""The code that each rank runs in the tests. ``python -m tests.distributed.cases NAME...`` runs some on one rank.

Each function asserts on its own rank, and its result is written to ``NAME-RANK.pt``.
"""

import os
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
import torch as th
import torch.distributed as dist
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, ProgressBarCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import (
    AdaptiveKLCallback,
    AutoResumeCallback,
    FaultWarning,
    NumericalError,
    SafePPO,
    normalize_advantages,
)
from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.distributed.ranks import Ranks
from tests.algorithms.test_drop_in import BatchNormExtractor
from tests.callbacks.test_masks import RowMask
from tests.guards.test_update import corrupt_gradient
from tests.helpers import NAN, CallAt, build_tiny_model, count_launches, create_tracer_envs, flatten_weights, is_finite

RANK = int(os.environ.get("RANK", 0))
BUFFER_FIELDS = ("observations", "actions", "values", "log_probs", "advantages", "returns")


def build_model(env=None, **settings):
    return build_tiny_model("PPO", env, distributed=True, **settings)


def gather_from_ranks(value):
    return Ranks.join().all_gather(value)


def has_identical_weights(model):
    first, *others = gather_from_ranks(flatten_weights(model))
    return all(th.equal(first, other) for other in others)


def _assert_equals_one_process(masked_rows, **settings):
    settings |= {"n_epochs": 14, "batch_size": 96, "max_grad_norm": 0.1, "learning_rate": 1e-3, "ent_coef": 0.01}
    distributed_model, data = build_model(**settings), {}
    initial_weights = {key: value.clone() for key, value in distributed_model.policy.state_dict().items()}
    copy_buffer = CallAt(
        "rollout_end",
        lambda _: data.update({name: getattr(distributed_model.rollout_buffer, name).copy() for name in BUFFER_FIELDS}),
    )
    distributed_model.learn(1, [RowMask(slice(0, masked_rows[RANK])), copy_buffer])
    parts, masks = gather_from_ranks(data), gather_from_ranks(get_runtime(distributed_model).rollout.samples.enforced)

    single = build_tiny_model("PPO", create_tracer_envs("PPO", *[{}] * 2 * len(parts)), **settings)
    single.policy.load_state_dict(initial_weights)

    def fill_buffer(_):
        for name in BUFFER_FIELDS:
            getattr(single.rollout_buffer, name)[:] = np.concatenate([part[name] for part in parts], axis=1)
        get_runtime(single).rollout.samples.enforced[:] = np.concatenate(masks, axis=1)

    single.learn(1, CallAt("rollout_end", fill_buffer))
    assert th.allclose(
        flatten_weights(distributed_model), flatten_weights(single), atol=1e-5
    ) and has_identical_weights(distributed_model)
    for key in ("train/value_loss", "train/approx_kl", "train/grad_norm"):
        assert distributed_model.logger.name_to_value[key] == pytest.approx(single.logger.name_to_value[key], rel=1e-2)
    return distributed_model


def check_update_equals_one_process_on_the_combined_data():
    assert count_launches(_assert_equals_one_process([0, 0, 0]), "update")
    _assert_equals_one_process([0, 0, 0], fast=False, kl_coef=0.5)


def check_gradients_are_weighted_by_unmasked_samples():
    _assert_equals_one_process([2, 13, 7])
    _assert_equals_one_process([16, 3, 0], kl_coef=0.5)
    decay = {"optimizer_kwargs": {"weight_decay": 0.1}}
    _assert_equals_one_process([3, 16, 0], vf_coef=0.0, policy_kwargs=decay)


def check_progress_bar_counts_all_ranks():
    progress_bar = ProgressBarCallback()
    build_model().learn(128, progress_bar)
    assert progress_bar.pbar.n == 128


def check_initial_weights_are_equal_and_data_differs():
    for seed in (0, None, RANK):
        model = build_model(seed=seed)
        assert has_identical_weights(model)
        model.learn(128).save("model")
        loaded = SafePPO.load("model", create_tracer_envs("PPO")).learn(64)
        for each in (model, loaded):
            data = gather_from_ranks((each.rollout_buffer.observations[0, 3], each.rollout_buffer.actions[0, 0]))
            assert all(len(set(values)) == len(data) for values in zip(*data, strict=True)) and has_identical_weights(
                each
            )


def check_timesteps_and_schedules_count_all_ranks():
    recorded = []
    model = build_model(learning_rate=lambda progress: 1e-3 * progress).learn(
        256, lambda names, _: recorded.append(names["self"].num_timesteps) or True
    )
    assert recorded == list(range(4, 257, 4)) and model._n_updates == 12
    assert model.policy.optimizer.param_groups[0]["lr"] == 0


def check_captured_and_eager_ranks_stay_identical():
    model = build_model(policy_kwargs={"features_extractor_class": BatchNormExtractor}, batch_size=12)
    if RANK:
        evaluate_actions = model.policy.evaluate_actions
        model.policy.evaluate_actions = lambda *args: evaluate_actions(*args)
    model.learn(512, [RowMask(slice(0, 9 * RANK)), AdaptiveKLCallback(1e-6)])
    assert has_identical_weights(model) and bool(count_launches(model, "update")) == (RANK == 0)


def check_repeated_learn_keeps_captured_graphs_and_cpu_affinity():
    get_affinity, model = getattr(os, "sched_getaffinity", lambda _: None), build_model()
    before, count = get_affinity(0), count_launches(model.learn(256), "update")
    assert count_launches(model.learn(64), "update") == count + 6 and get_affinity(0) == before
    # A rank whose weights have diverged gets rank 0's.
    model.policy.log_std.data += RANK
    model.learn(64, CallAt(1, lambda each: has_identical_weights(each) or pytest.fail("The ranks differ.")))


def check_advantages_are_normalized_over_all_ranks():
    for scale, offset in ((1.0, 0.0), (1.0, 1e6), (1e37, 0.0)):
        parts = [th.randn(5 + rank, generator=th.Generator().manual_seed(rank)) * scale + offset for rank in range(2)]
        expected = normalize_advantages(th.cat(parts).double()).split([5, 6])[RANK]
        assert th.allclose(normalize_advantages(parts[RANK], distributed=True).double(), expected, atol=1e-6)
    assert not normalize_advantages(th.full((3 * RANK,), 0.1), distributed=True).any()
    with pytest.raises(NumericalError, match="rank 1"):
        normalize_advantages(th.tensor([1.0, NAN if RANK else 2.0]), distributed=True)


def check_nan_advantage_on_one_rank_raises_on_all():
    model = build_model()
    before = flatten_weights(model)
    with pytest.raises(NumericalError, match=r"(?s)rank 1.*advantages hold nan"):
        model.learn(64, CallAt("rollout_end", lambda each: RANK and each.rollout_buffer.advantages.fill(NAN)))
    assert th.equal(flatten_weights(model), before)


def check_normalization_statistics_are_merged():
    env, recorded = VecNormalize(create_tracer_envs("PPO")), []
    step_wait, reset = env.venv.step_wait, env.venv.reset
    env.venv.step_wait = lambda: recorded.append((result := step_wait())[0]) or result
    env.venv.reset = lambda: recorded.append(result := reset()) or result
    build_model(env).learn(192)
    combined = np.concatenate([batch for batches in gather_from_ranks(recorded) for batch in batches])
    assert env.obs_rms.count == pytest.approx(len(combined)) and env.ret_rms.count == pytest.approx(192)
    assert np.allclose(env.obs_rms.mean, combined.mean(0), atol=1e-5) and np.allclose(
        env.obs_rms.var, combined.var(0), atol=1e-5
    )


def check_nan_gradient_on_one_rank_is_skipped_on_all():
    model = build_model()
    corrupt_gradient(model.policy.log_std, NAN, lambda call: RANK and call == 2)
    with pytest.warns(FaultWarning, match="gradient of policy.log_std"):
        model.learn(64)
    assert (
        has_identical_weights(model)
        and is_finite(model)
        and model.policy.optimizer.state[model.policy.log_std]["step"] == 5
    )


def check_nan_weights_on_one_rank_are_rolled_back():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = build_model().learn(
            64, CallAt("rollout_end", lambda each: RANK and each.policy.log_std.data.fill_(NAN))
        )
    assert has_identical_weights(model) and model.health.counts == ({"weights": 1} if RANK else {})


def check_target_kl_stops_all_ranks():
    model = build_model(target_kl=1e-4, learning_rate=1e-2, n_epochs=20).learn(256)
    assert (
        has_identical_weights(model)
        and gather_from_ranks(model._n_updates) == [model._n_updates] * 2
        and model._n_updates < 20
    )


def check_callback_on_one_rank_stops_all():
    model = build_model().learn(10**6, lambda names, _: not RANK or names["self"].num_timesteps < 80)
    assert model.num_timesteps == 80 and has_identical_weights(model)


def check_fully_masked_rollouts_raise_on_all_ranks():
    with pytest.warns(UserWarning, match="skipped"), pytest.raises(NumericalError, match="in a row"):
        build_model().learn(10**6, RowMask(slice(None)))


def check_fault_limit_on_one_rank_raises_on_all():
    with warnings.catch_warnings(), pytest.raises(NumericalError, match=r"(?s)rank 1.*reward.*most recent"):
        warnings.simplefilter("ignore")
        build_model(create_tracer_envs("PPO", faults=lambda step: {"reward": NAN} if RANK else {})).learn(10**6)


def check_caught_error_on_one_rank_stops_the_others():
    def raise_on_rank_1(*_):
        return 1 / (1 - RANK) and None

    update_failure_model = build_model()
    update_failure_model.policy.log_std.register_hook(raise_on_rank_1)
    for model, callback in ((build_model(), CallAt(3, raise_on_rank_1)), (update_failure_model, None)):
        start_time = time.monotonic()
        with (
            pytest.raises(ZeroDivisionError)
            if RANK
            else pytest.raises(RuntimeError, match=r"(?i)rank 1.*ZeroDivisionError")
        ):
            model.learn(10**6, callback)
        dist.barrier()
        assert time.monotonic() - start_time < 60
    assert has_identical_weights(build_model().learn(64))


def check_unequal_settings_are_rejected():
    with pytest.raises(ValueError, match="n_epochs is 3 on rank 0 and 4 on rank 1"):
        build_model(n_epochs=3 + RANK)
    with pytest.raises(ValueError, match="total_timesteps"):
        build_model().learn(64 + RANK)
    with pytest.raises(ValueError, match="batch_size"):
        build_model().learn(256, CallAt(20, lambda each: setattr(each, "batch_size", 8 + RANK)))


def check_only_rank_0_writes_and_logs_cover_all_ranks():
    output_directory = f"written-by-{RANK}"
    faults = (lambda step: {"reward": NAN if step == 3 else 3.0}) if RANK else (lambda step: {"reward": 1.0})
    model = build_model(VecNormalize(create_tracer_envs("PPO", faults=faults)))
    model.set_logger(configure(output_directory, ["csv"]))
    evaluation = EvalCallback(
        VecNormalize(create_tracer_envs("PPO")),
        eval_freq=16,
        log_path=output_directory,
        best_model_save_path=output_directory,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.learn(
            64,
            [
                evaluation,
                CheckpointCallback(16, output_directory, save_vecnormalize=True),
                RowMask(slice(0, 8 * (1 - RANK))),
            ],
        )
    model.save(f"{output_directory}/model")
    written = [path for path in Path(output_directory).iterdir() if path.stat().st_size]
    assert len(written) == (0 if RANK else 6)
    if not RANK:
        row = pd.read_csv(f"{output_directory}/progress.csv").iloc[-1]
        assert (row["rollout/ep_rew_mean"], row["safety/reward_faults"], row["filter/row_rate"]) == (24, 2, 0.25)


def _assert_hung_rank_is_named(model, hung_rank, phase, seconds):
    """Block ``hung_rank`` until the others have timed out. Their error must name only that rank."""
    timeout_markers = [Path(f"timed-out-{phase}-{rank}") for rank in range(dist.get_world_size())]

    def block_hung_rank(_):
        deadline = time.monotonic() + 90
        while hung_rank == RANK and sum(map(Path.exists, timeout_markers)) < len(timeout_markers) - 1:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    if phase == "update":
        model.policy.log_std.register_hook(block_hung_rank)
    with pytest.raises(RuntimeError, match=rf"has not answered within {seconds} s \(rank {hung_rank}\)"):
        model.learn(10**6, CallAt(3, block_hung_rank) if phase == "rollout" else None)
    timeout_markers[RANK].touch()
    while not all(map(Path.exists, timeout_markers)):
        time.sleep(0.05)


def run_with_hung_rank():
    # After the first update, no slow imports remain.
    build_model().learn(1)
    _assert_hung_rank_is_named(build_model(rank_timeout=4), 1, "update", 4)
    assert has_identical_weights(build_model().learn(1))


def _init_user_defined_group(name, backend, seconds):
    store = dist.FileStore(name, 2)
    store.set(f"ready/{RANK}", "")
    store.get(f"ready/{1 - RANK}")
    dist.init_process_group(backend, store=store, rank=RANK, world_size=2, timeout=timedelta(seconds=seconds))


def run_in_user_defined_group():
    # A CPU-only group, on a host with mock GPUs and NCCL, where the user has selected a GPU.
    _init_user_defined_group("first", "cpu:gloo", 120)
    cuda = {"is_available": lambda: True, "is_initialized": lambda: True, "current_device": lambda: 3}
    with (
        mock.patch.multiple(th.cuda, set_device=pytest.fail, **cuda),
        mock.patch.object(dist, "is_nccl_available", return_value=True),
    ):
        assert dist.get_backend_config(Ranks.join()._group) == "cpu:gloo"
    assert has_identical_weights(build_model().learn(64))
    dist.destroy_process_group()
    _init_user_defined_group("second", "gloo", 4)
    _assert_hung_rank_is_named(build_model(), 0, "rollout", 4)
    dist.destroy_process_group()


def run_until_rank_1_dies():
    build_model().learn(10**9, CallAt(40, lambda _: RANK and psutil.Process().kill()))


def run_with_restart():
    total, is_first_attempt = int(os.environ["TOTAL"]), not Path("killed").exists()

    def kill_rank(_):
        if RANK and is_first_attempt:
            Path("killed").touch()
            psutil.Process().kill()

    model = build_model(VecNormalize(create_tracer_envs("PPO")), learning_rate=lambda progress: 1e-3 * (1 + progress))
    model.learn(total, [AutoResumeCallback("run", 64), AdaptiveKLCallback(1e-12), CallAt(40, kill_rank)])
    assert (
        has_identical_weights(model)
        and len(set(gather_from_ranks(model.rollout_buffer.actions[0, 0]))) == dist.get_world_size()
    )
    return [model._num_timesteps_at_start, model.num_timesteps, round(model.env.ret_rms.count), model.kl_coef]


def run_with_short_rendezvous_timeout():
    Path(f"imported-{RANK}").touch()
    while len(list(Path().glob("imported-*"))) < 2:
        time.sleep(0.05)
    Ranks.join(3)
    # The user's own collectives in the default group are not subject to rank_timeout.
    time.sleep(4 * RANK)
    dist.barrier()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        th.save(globals()[name](), f"{name}-{RANK}.pt")
