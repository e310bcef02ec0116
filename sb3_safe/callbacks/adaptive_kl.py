"""Adapts the KL coefficient or the learning rate to a target KL divergence."""

from __future__ import annotations

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import FloatSchedule

from sb3_safe.algorithms.off_policy import SafeSAC
from sb3_safe.algorithms.on_policy import SafeMaskablePPO, SafePPO, SafeRecurrentPPO
from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.core.arguments import require_number

_DEFAULT_BOUNDS = {"kl_coef": (1e-4, 1e2), "learning_rate": (1e-6, 1e-2)}
_INITIAL_KL_COEF = 0.2


class AdaptiveKLCallback(BaseCallback):
    """Makes updates smaller when their KL exceeds twice the target, and larger when it is below half the target.

    :param target: The target KL divergence of one update
    :param adapt: ``"kl_coef"``, which starts from the model's own or else from 0.2, or ``"learning_rate"``,
        which starts from the current rate and replaces any schedule
    :param factor: One adjustment multiplies or divides the value by this factor
    :param bounds: The minimum and maximum value. By default (1e-4, 100) for ``kl_coef``, and (1e-6, 0.01) for
        the learning rate.
    :param verbose: As for ``BaseCallback``
    """

    def __init__(
        self,
        target: float,
        adapt: str = "kl_coef",
        *,
        factor: float = 1.5,
        bounds: tuple[float, float] | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        if not isinstance(adapt, str) or adapt not in _DEFAULT_BOUNDS:
            raise ValueError(f'adapt must be "kl_coef" or "learning_rate", not {adapt!r}.')
        require_number("target", target)
        require_number("factor", factor, 1)
        try:
            low, high = _DEFAULT_BOUNDS[adapt] if bounds is None else bounds
        except (TypeError, ValueError):
            raise ValueError(f"bounds must be a (minimum, maximum) pair or None, not {bounds!r}.") from None
        require_number("bounds[0]", low)
        require_number("bounds[1]", high, low, inclusive=True)
        self.target, self.adapt, self.factor, self.bounds = target, adapt, factor, (low, high)
        self._adjusted_at = 0

    def _init_callback(self) -> None:
        model, self._adjusted_at = self.model, self.model._n_updates
        supported = (
            (SafePPO, SafeSAC) if self.adapt == "kl_coef" else (SafePPO, SafeSAC, SafeMaskablePPO, SafeRecurrentPPO)
        )
        if not isinstance(model, supported):
            raise TypeError(
                f"AdaptiveKLCallback cannot adapt the {self.adapt} of {type(model).__name__}. It works with SafePPO "
                "and SafeSAC, and for the learning rate also with SafeMaskablePPO and SafeRecurrentPPO."
            )
        if self.adapt == "kl_coef" and get_runtime(model).has_user_kl_coef:
            raise TypeError(
                f"{type(model).__name__} defines its own kl_coef, which is not the weight of sb3_safe's KL penalty. "
                'Rename that attribute, or pass adapt="learning_rate".'
            )
        if isinstance(model, SafeSAC) and self.adapt == "learning_rate" and not model.kl_penalty_coef:
            raise ValueError("SafeSAC measures no KL while kl_coef is 0. Give it a small kl_coef, such as 1e-4.")

    def _on_training_start(self) -> None:
        self._set_value(self._get_value() or (_INITIAL_KL_COEF if self.adapt == "kl_coef" else 0.0))

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        model, logs = self.model, self.logger.name_to_value
        # SAC's average actor reflects an adjustment only after 1 / tau updates.
        update_interval = 1 / model.tau if isinstance(model, SafeSAC) else 1
        # Without the KL penalty, a "train/kl" entry is the user's own.
        kl = logs.get("train/kl" if getattr(model, "kl_penalty_coef", 0) else "train/approx_kl")
        if kl is None or model._n_updates - self._adjusted_at < update_interval:
            return
        self._adjusted_at = model._n_updates
        multiplier = 1.0
        if kl > 2 * self.target:
            multiplier = self.factor
        elif kl < self.target / 2:
            multiplier = 1 / self.factor
        self._set_value(self._get_value() * multiplier if self.adapt == "kl_coef" else self._get_value() / multiplier)

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _get_value(self) -> float:
        if self.adapt == "kl_coef":
            return self.model.kl_coef  # type: ignore[attr-defined, no-any-return]
        return self.model.lr_schedule(self.model._current_progress_remaining)

    def _set_value(self, value: float) -> None:
        value = min(max(value, self.bounds[0]), self.bounds[1])
        setattr(self.model, self.adapt, value)
        if self.adapt == "learning_rate":
            self.model.lr_schedule = FloatSchedule(value)
