import numpy as np
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

from tests.diagnostics.helpers import assert_one_message, create_envs, record_learn, record_warnings
from tests.helpers import build_tiny_model

OBSERVATION = np.zeros(1, np.float32)


def record_predictions(model, *args, **kwargs):
    with record_warnings() as messages:
        for _ in range(20):
            model.predict(OBSERVATION, *args, **kwargs)
    return messages


def build_model(name):
    return build_tiny_model(name, create_envs(name))


def test_predict_without_masks_is_reported_also_after_load():
    model = build_model("MaskablePPO").learn(32)
    model.save("model")
    assert record_predictions(model, None, None, True, np.ones(3, bool)) == []
    for each in (model, type(model).load("model")):
        assert_one_message(record_predictions(each), "without action_masks")


def test_evaluate_policy_of_sb3_is_reported_and_that_of_contrib_is_not():
    model = build_model("MaskablePPO").learn(32)
    with record_warnings() as messages:
        evaluate_with_masks(model, create_envs("MaskablePPO"), 2)
    assert messages == []
    with record_warnings() as messages:
        evaluate_policy(model, create_envs("MaskablePPO"), 2)
    assert_one_message(messages, "sb3_contrib.common.maskable.evaluation")


def test_eval_callback_gets_masks_and_gives_no_warning():
    callback = EvalCallback(create_envs("MaskablePPO"), eval_freq=16, verbose=0)
    assert record_learn(build_model("MaskablePPO"), 32, callback) == []


def test_model_trained_without_masks_gives_no_warning():
    assert record_predictions(build_model("MaskablePPO").learn(32, use_masking=False)) == []


def test_recurrent_predict_without_state_is_reported():
    assert_one_message(record_predictions(build_model("RecurrentPPO")), "without state")


def test_recurrent_predict_with_state_or_at_episode_starts_gives_no_warning():
    model = build_model("RecurrentPPO")
    with record_warnings() as messages:
        evaluate_policy(model, create_envs("RecurrentPPO"), 30)
    assert messages == [] and record_predictions(model, episode_start=np.ones(1, bool)) == []
