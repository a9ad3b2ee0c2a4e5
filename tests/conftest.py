import gc
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, suppress_health_check=HealthCheck
)
settings.load_profile("quick")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all that torch and the tests have imported
