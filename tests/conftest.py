import os
import tempfile

import pytest
import torch

# Set before any rank starts: gloo stays on loopback, and W&B stays offline and out of $HOME, and
# MLflow sends no telemetry.
_scratch = tempfile.TemporaryDirectory(prefix="distlog-tests-")
os.environ.update(
    GLOO_SOCKET_IFNAME="lo" if os.path.exists("/sys/class/net/lo") else "lo0",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_CONFIGURE_LOGGING="false",  # or an older one closes the streams that pytest captures
    DO_NOT_TRACK="true",
    OMP_NUM_THREADS="1",
    RES_OPTIONS="timeout:1",  # torch looks up a name for each connection, and queries get lost
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    **{f"WANDB_{name}_DIR": _scratch.name for name in ("DATA", "CACHE", "CONFIG")},
)
torch.set_num_threads(1)

try:
    from hypothesis import settings
except ImportError:  # the GPU tests run without it
    pass
else:
    settings.register_profile("quick", derandomize=True, deadline=None, database=None)
    settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def fake_device(monkeypatch):
    from tests.support.fake_device import FakeDevice

    return FakeDevice(monkeypatch)
