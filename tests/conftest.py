import gc
import os
import signal

import numpy as np
import pytest
import torch
from helpers import DIGITS, TINY

import iwae_dist


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_ERROR_REPORTING="false",
        WANDB__DISABLE_STATS="true",
        WANDB__DISABLE_MACHINE_INFO="true",
        NETRC=os.devnull,
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )
    torch.set_num_threads(1)
    gc.freeze()  # torch's objects, which every full collection would scan
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it, for its children too


def pytest_collection_modifyitems(items):
    # These wait for timeouts. At the end of the suite, no other test would be left to use the idle cores.
    items.sort(key=lambda item: item.path.name != "test_wandb.py")
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the tests' files out of the user's caches, and all but the GPU tests on the CPU."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home), XDG_CONFIG_HOME=str(home), XDG_DATA_HOME=str(home))
    os.environ["ACCELERATE_USE_CPU"] = "true"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Options for a run of a moment: 81 training digits in batches of 16, so the last batch holds one."""
    directory = tmp_path_factory.mktemp("digits")
    np.save(directory / "train.npy", DIGITS[:90])
    np.save(directory / "test.npy", DIGITS[90:103])
    return TINY | {"data.path": str(directory / "train.npy"), "data.test_path": str(directory / "test.npy")}


@pytest.fixture(scope="session")
def tiny_run(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "tiny"
    iwae_dist.train("reference", tiny | {"out": out})
    return out
