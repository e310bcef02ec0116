"""``python -m tests.compat.renamed`` trains once for each of torch's private names, as if torch had renamed it.

torch needs most of them itself, so they cannot be deleted. Instead the package is reimported with another name.
"""

import gc
import importlib.util
import re
import sys
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType

import torch as th

from sb3_safe.compat import source_fingerprints

MODULE = "sb3_safe.compat.torch_internals"
SOURCE = (Path(__file__).parents[2] / f"{MODULE.replace('.', '/')}.py").read_text("utf-8")
NAMES = sorted(set(re.findall(r'(?<=[".])_(?:C\b|[a-z]\w*)', SOURCE)))
# The fast path does not depend on these, and each has a fallback.
OPTIONAL = {"_orig_mod", "_validate_args", "_get_backend", "_device_types", "_timeout"}
OPTIONAL |= {
    "_get_process_group_store",
    "_linear_pointwise",
    "_cuda_endAllocateToPool",
    "_cuda_releasePool",
}
SHORT_RUN_SETTINGS = {"PPO": {"n_steps": 6, "batch_size": 12, "n_epochs": 2}, "SAC": {}}


def import_without(name):
    for module_name in list(sys.modules):
        if module_name.startswith(("sb3_safe", "tests.helpers")) and module_name != source_fingerprints.__name__:
            del sys.modules[module_name]
    module = sys.modules[MODULE] = ModuleType(MODULE)
    # The package's own import would import the module while it is still empty.
    sys.modules["sb3_safe"] = importlib.util.module_from_spec(spec := importlib.util.find_spec("sb3_safe"))
    exec(re.sub(rf'(?<=[".]){name}\b', f"{name}gone", SOURCE), vars(module))
    spec.loader.exec_module(sys.modules["sb3_safe"])
    return importlib.import_module("tests.helpers")


def check_training(name, expected):
    helpers = import_without(name)
    for algorithm, expected_weights in expected.items():
        for fast in (True, False):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                model = helpers.build_tiny_model(algorithm, fast=fast, **SHORT_RUN_SETTINGS[algorithm]).learn(12)
                model.predict(model.observation_space.sample())
            is_off, messages = fast and name not in OPTIONAL, helpers.get_messages(caught, UserWarning)
            assert len(messages) == is_off, messages
            assert all("gone" in message and "fast path is off" in message for message in messages), messages
            assert th.allclose(helpers.flatten_weights(model), expected_weights, 0, 1e-4 * (fast and not is_off))


if __name__ == "__main__":
    th.set_num_threads(1)
    # Fingerprints do not depend on torch, and computing them would take half of each check.
    source_fingerprints.find_definition = cache(source_fingerprints.find_definition)
    from tests.helpers import build_tiny_model, flatten_weights, get_sb3_class

    expected = {
        key: flatten_weights(build_tiny_model(key, cls=get_sb3_class(key), **settings).learn(12))
        for key, settings in SHORT_RUN_SETTINGS.items()
    }
    for name in NAMES:
        print(name, flush=True)
        gc.freeze()
        check_training(name, expected)
