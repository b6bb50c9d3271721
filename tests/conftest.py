import os
import signal
from importlib.util import find_spec

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads; the tests run side by side, one core each
os.environ["WANDB_MODE"] = "offline"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def restore_signal_state():
    import lsac_continuous_action as lsac

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    lsac.stop_signals.clear()
    for number, handler in handlers.items():
        signal.signal(number, handler)


def pytest_runtest_setup(item):
    if "dm_control" in item.name and not find_spec("dm_control"):
        pytest.skip("needs the dmc extra")
