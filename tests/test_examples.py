from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.processes import run_forked_python

SHORT_RUN = ["total_timesteps=64", "n_steps=32", "batch_size=16"]
SAVE_PATH, DIRECTORY = "save_path=out/model", "output_directory=out"
# An untrained agent's game of Breakout is much shorter than one of Pong.
ATARI = ["env=ALE/Breakout-v5", "n_eval_episodes=1", DIRECTORY]
OVERRIDES = {
    "cartpole": [*SHORT_RUN, SAVE_PATH],
    "mujoco_ppo": [*SHORT_RUN, SAVE_PATH],
    "mujoco_sac": ["env=InvertedPendulum-v5", "total_timesteps=64", "learning_starts=48", "buffer_size=100", SAVE_PATH],
    "atari": [*ATARI, *SHORT_RUN, "n_envs=2", "n_epochs=1"],
    "atari_dqn": [*ATARI, "total_timesteps=64", "learning_starts=56", "buffer_size=200", "exploration_final_eps=1"],
    "best_model": [*SHORT_RUN, "eval_freq=32", "folder=out"],
    "zero_advantage": [*SHORT_RUN, SAVE_PATH],
    "preemptible": [*SHORT_RUN, "folder=out"],
    "sick_run": [*SHORT_RUN, "folder=out"],
}


@pytest.mark.parametrize("script", OVERRIDES)
def test_example_trains_saves_and_prints_a_score(script):
    if script.startswith("atari"):
        pytest.importorskip("ale_py")
    assert "Score: " in run_forked_python(ROOT / "examples" / f"{script}.py", *OVERRIDES[script])
    assert list(Path("out").glob("*model.zip"))
