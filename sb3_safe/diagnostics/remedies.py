"""Selects the hyperparameter changes that an algorithm supports."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

LOWER_POLICY_LEARNING_RATE = "lower the policy's learning_rate"
# A learning_rate of at least this value is probably a typo, such as 3e4 for 3e-4, so the advice quotes it.
_SUSPICIOUS_LEARNING_RATE = 0.1


def format_remedies(remedies: Iterable[str], settings: Mapping[str, object]) -> str:
    """Join the remedies that apply to an algorithm.

    :param remedies: Phrases such as ``"lower gamma"``, the most effective first
    :param settings: The algorithm's constructor arguments and their current values
    """
    available = _list_available_remedies(settings)
    text = ", or ".join(remedy for remedy in remedies if remedy in available)
    learning_rate = settings.get("learning_rate")
    if isinstance(learning_rate, (int, float)) and learning_rate >= _SUSPICIOUS_LEARNING_RATE:
        return f"{text} (learning_rate={learning_rate:g})"
    return text


def _list_available_remedies(settings: Mapping[str, object]) -> set[str]:
    available = {"normalize observations and rewards"}
    learns_ent_coef = isinstance(settings.get("ent_coef"), str)
    is_off_policy = "buffer_size" in settings
    if learns_ent_coef:
        available.add("give ent_coef a fixed value")
    # TRPO's learning_rate applies only to the critic.
    if "cg_max_steps" not in settings:
        available.add(LOWER_POLICY_LEARNING_RATE)
    for name, value in settings.items():
        # For an off-policy algorithm, n_steps is not the length of a rollout.
        if name == ("ent_coef" if learns_ent_coef else "target_entropy") or (name == "n_steps" and is_off_policy):
            continue
        if value is None:
            available.add(f"set {name}")
            continue
        available.add(f"raise {name}")
        if name == "target_entropy" or not isinstance(value, (int, float)) or value != 0:
            available.add(f"lower {name}")
    return available


def infer_settings(log_keys: Collection[str], learning_rate: float | None) -> dict[str, object]:
    """Return the settings that a logged run probably had. A log has none, but its keys identify the algorithm.

    :param log_keys: The keys that have a value in the log
    :param learning_rate: The largest logged value, if any
    """
    # Only the names matter, except for the values that _list_available_remedies tests.
    unknown = object()
    settings = {"learning_rate": learning_rate or unknown, "gamma": unknown}
    if "train/ent_coef" in log_keys:
        return settings | {"ent_coef": "auto", "target_entropy": unknown, "buffer_size": unknown}
    if "rollout/exploration_rate" in log_keys:
        return settings | dict.fromkeys(("target_update_interval", "buffer_size", "exploration_fraction"), unknown)
    if "train/actor_loss" in log_keys:
        return settings | dict.fromkeys(("tau", "buffer_size", "action_noise"), unknown)
    if "train/kl_divergence_loss" in log_keys:
        return settings | dict.fromkeys(("cg_max_steps", "target_kl", "n_steps"), unknown)
    if "train/approx_kl" in log_keys:
        settings |= {"n_epochs": unknown, "target_kl": None}
    if "train/entropy_loss" in log_keys:
        settings |= {"ent_coef": unknown, "n_steps": unknown}
    return settings
