"""What workers and learners rely on: errors arrive, deaths are noticed, and no process is left."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest

from graphrl.training import processes
from graphrl.training.processes import ProcessPool
from tests.faulty import survivors
from tests.training.jobs import both_hang, divide, forever, stubborn, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")
DIVIDERS = [partial(divide, 6), partial(divide, 8)]


@pytest.fixture(autouse=True)
def _no_process_is_left():
    yield
    assert not multiprocessing.active_children()


def call_stubborn(folder, fault=""):
    jobs = [partial(stubborn, folder, fault, number) for number in range(2)]
    with ProcessPool(jobs, "worker", method="spawn") as pool:
        pool.start()
        pool.send()
        pool.receive()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_answers_come_in_order_and_errors_with_their_cause(method):
    with ProcessPool(DIVIDERS, "learner", first=1, method=method) as pool:
        pool.start()
        pool.send(0)
        with pytest.raises(ZeroDivisionError, match="In learner 1") as raised:
            pool.receive()
        assert "number / divisor" in str(raised.value.__cause__)
        pool.send(None)
        with pytest.raises(RuntimeError, match="UnpicklableError: one and two"):
            pool.receive()
        pool.send(2)
        assert [quotient for quotient, _ in pool.receive()] == [3, 4]


def test_only_a_fork_takes_a_job_that_cannot_be_pickled():
    lock = threading.Lock()
    jobs = [lambda cleanup: lock.locked]
    with pytest.raises(TypeError, match="Each worker gets a pickled copy"):
        ProcessPool(jobs, "worker", method="spawn")
    with ProcessPool(jobs, "worker", method="fork") as pool:
        pool.start()
        pool.send()
        assert pool.receive() == [False]


@pytest.mark.parametrize(("method", "said"), [("fork", "started"), ("spawn", "if __name__ ==")])
def test_a_script_without_a_main_guard_can_fork_and_is_else_told_so(method, said, tmp_path):
    (tmp_path / "script.py").write_text(
        "from graphrl.training.processes import ProcessPool\n"
        f"with ProcessPool([lambda cleanup: print], 'worker', method={method!r}) as pool:\n"
        "    pool.start()\n"
        "raise SystemExit('started')\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, tmp_path / "script.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert said in done.stderr.splitlines()[-1]


def test_idle_processes_clean_up_and_what_they_started_ends(tmp_path):
    call_stubborn(tmp_path)
    assert len(list(tmp_path.glob("*.closed"))) == 2
    assert survivors(tmp_path) == []


@pytest.mark.parametrize("fault", ["slow exit", "hang at close"])
def test_a_process_that_does_not_end_is_killed_and_waited_for(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "SECONDS_TO_CLOSE", 0)  # as on a machine with no time to spare
    call_stubborn(tmp_path, fault)
    assert survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("error at start", ZeroDivisionError, "own words\nIn worker 1"),
        ("death at call", ChildProcessError, "A worker died, as when it is killed"),
    ],
)
def test_no_process_is_left_by_a_fault_while_the_other_is_busy(fault, error, message, tmp_path):
    with pytest.raises(error, match=message):
        call_stubborn(tmp_path, fault)
    assert survivors(tmp_path) == []


def test_a_process_that_was_killed_between_calls_is_noticed():
    with ProcessPool(DIVIDERS, "worker", method="spawn") as pool:
        pool.start()
        process = multiprocessing.active_children()[0]
        process.kill()
        process.join()
        with pytest.raises(ChildProcessError, match="A worker died"):
            pool.send(2)


@pytest.mark.parametrize("moment", ["start", "call", "close"])
def test_no_process_is_left_by_ctrl_c(moment, tmp_path):
    def interrupt():
        wait_until(lambda: both_hang(tmp_path))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        call_stubborn(tmp_path, f"hang at {moment}")
    assert survivors(tmp_path) == []


def test_all_end_with_a_killed_owner(tmp_path):
    context = multiprocessing.get_context("fork")
    owner = context.Process(target=call_stubborn, args=(tmp_path, "hang at call"))
    owner.start()
    wait_until(lambda: both_hang(tmp_path))
    owner.kill()
    owner.join()
    wait_until(lambda: not survivors(tmp_path))


def test_a_process_that_the_caller_starts_meanwhile_is_left_alone():
    bystander = multiprocessing.get_context("spawn").Process(target=forever, daemon=True)
    with ProcessPool(DIVIDERS, "worker", method="spawn") as pool:
        pool.start()
        bystander.start()
    assert psutil.Process(bystander.pid).status() != psutil.STATUS_ZOMBIE
    bystander.kill()
    bystander.join()
