import gc
import multiprocessing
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
# Workers and learners start from one process that has made the imports. As with spawn, which a few
# tests ask for, they inherit nothing from the test.
multiprocessing.set_start_method("forkserver", force=True)
multiprocessing.set_forkserver_preload(["graphrl.training.train", "torch._dynamo"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all that torch and the tests have imported
