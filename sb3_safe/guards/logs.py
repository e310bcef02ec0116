"""Whichever code dumps the log, it gets the fault counts, and None in place of NaN."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from stable_baselines3.common.logger import DISABLED, Logger

from sb3_safe.compat.patching import Patches
from sb3_safe.core.health import Health
from sb3_safe.core.logs import replace_non_finite_values
from sb3_safe.guards.base import TrainingContext


def patch_logger(health: Health, context: TrainingContext, patches: Patches) -> None:
    """Call :func:`complete_logs` before each ``logger.dump``, which callbacks call too.

    :param health: The model's fault records
    :param context: Has the logger
    :param patches: Receives the patch
    """
    if context.logger is not None:
        patches.wrap(context.logger, "dump", partial(_complete_and_dump, context.logger, health))


def _complete_and_dump(
    logger: Logger, health: Health, dump: Callable[..., None], *args: object, **kwargs: object
) -> None:
    complete_logs(logger, health)
    dump(*args, **kwargs)


def complete_logs(logger: Logger, health: Health) -> None:
    """Record the fault counts, and replace each value that is not finite by None.

    :param logger: A logger that is about to be dumped
    :param health: The model's fault records
    """
    for key, count in health.get_log_values().items():
        logger.record(key, count)
    # A disabled logger writes nothing, and keeps its entries.
    replace_non_finite_values(logger, final=logger.level != DISABLED)
