"""The pool that workers and learners run in, and how our processes are interrupted and ended.

``ray.py`` has the pool's second backend.
"""

from __future__ import annotations

import abc
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import cloudpickle
import psutil

T = TypeVar("T")
Job = Callable[[ExitStack], Callable[..., T]]
"""Sets up a process, and returns the function that answers the calls to it. What it puts on the
stack is closed when the pool is."""

SECONDS_TO_CLOSE = 60  # after which a process that is still closing its envs is killed
_SECONDS_BETWEEN_LOOKS = 0.5
_CLOSE = b""


class _Failure(NamedTuple):
    error: Exception
    trace: str


class Member:
    """Runs one job, in a process of a pool. Each reply is a pickled value or failure."""

    def __init__(self, name: str) -> None:
        self._name, self._cleanup = name, ExitStack()
        self._function: Callable[..., object] | None = None

    def start(self, job: Job[object] | bytes) -> bytes:
        try:
            self._function = (pickle.loads(job) if isinstance(job, bytes) else job)(self._cleanup)
        except Exception as error:
            return self._failure(error)
        return pickle.dumps(None)

    def answer(self, arguments: bytes) -> bytes:
        assert self._function is not None
        try:
            return pickle.dumps(self._function(*pickle.loads(arguments)))
        except Exception as error:
            return self._failure(error)

    def close(self) -> None:
        self._cleanup.close()

    def _failure(self, error: Exception) -> bytes:
        """An error that does not survive pickling is sent as a RuntimeError with its text."""
        error.add_note(f"In {self._name}.")
        trace = "".join(traceback.format_exception(error))
        try:
            reply: bytes = cloudpickle.dumps(_Failure(error, trace))
            pickle.loads(reply)
        except Exception:
            plain = RuntimeError("".join(traceback.format_exception_only(error)).strip())
            reply = pickle.dumps(_Failure(plain, trace))
        return reply


class Pool(abc.ABC, Generic[T]):
    """A process for each job. :meth:`start` them, then :meth:`send` and :meth:`receive` in turn.

    A job's error is raised here, with its traceback as the cause. A process that dies raises a
    ``ChildProcessError``.

    Attributes:
        role: what messages call a process, such as "worker".
        names: those of the processes, which are numbered from ``first``.
        is_idle: whether all wait for a call, and so can be asked to close.
    """

    def __init__(self, count: int, role: str, first: int) -> None:
        self.role, self.is_idle = role, False
        self.names = [f"{role} {number}" for number in range(first, first + count)]

    @abc.abstractmethod
    def _send_jobs(self) -> None:
        """Have each process call :meth:`Member.start`."""

    @abc.abstractmethod
    def _send_arguments(self, arguments: bytes) -> None:
        """Have each process call :meth:`Member.answer`."""

    @abc.abstractmethod
    def _replies(self) -> Iterator[tuple[int, bytes]]:
        """The place and the reply of each process, as they come."""

    def start(self) -> None:
        """Wait until all jobs are set up, or the first has failed."""
        self._send_jobs()
        for _, reply in self._replies():
            self._value_of(reply)
        self.is_idle = True

    def send(self, *arguments: object) -> None:
        """Call the function of each job, and do not wait."""
        dumped, self.is_idle = pickle.dumps(arguments), False
        self._send_arguments(dumped)

    def receive(self) -> list[T]:
        """The answers in the order of the jobs. An error waits for them, so that all can close."""
        replies = sorted(self._replies())
        self.is_idle = True
        return [self._value_of(reply) for _, reply in replies]

    def _value_of(self, reply: bytes) -> T:
        value: T | _Failure = pickle.loads(reply)
        if isinstance(value, _Failure):
            raise value.error from ChildProcessError(f"The {self.role}'s traceback:\n{value.trace}")
        return value

    def _died(self) -> ChildProcessError:
        return ChildProcessError(
            f"A {self.role} died, as when it is killed or runs out of memory. Resume the run from "
            "its last checkpoint."
        )


def dump_job(job: Job[object], role: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        error.add_note(f"Each {role} gets a pickled copy of the arguments of train.")
        raise


class ProcessPool(Pool[T]):
    """Processes on this machine. Leaving its block ends them, and all that they have started.

    ``method`` is multiprocessing's start method, by default the one that the program has set.
    """

    def __init__(
        self, jobs: Sequence[Job[T]], role: str, first: int = 0, method: str | None = None
    ) -> None:
        super().__init__(len(jobs), role, first)
        self._method = method or multiprocessing.get_start_method(allow_none=True) or "spawn"
        # A fork inherits its job. Others get it through their pipe, since Process.start would wait
        # for each one's imports before it returned from writing large arguments.
        forks = self._method == "fork"
        self._inherited = [job if forks else None for job in jobs]
        self._dumped = [] if forks else [dump_job(job, role) for job in jobs]
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._tree, self._has_started = ProcessTree(), False

    def __enter__(self) -> ProcessPool[T]:
        context: Any = multiprocessing.get_context(self._method)  # the stubs omit its Process
        with ExitStack() as on_error:
            on_error.callback(self._kill)
            for name, job in zip(self.names, self._inherited, strict=True):
                ours, theirs = context.Pipe()
                self._pipes.append(ours)
                process = context.Process(target=_serve, args=(theirs, name, job))
                with theirs:
                    process.start()
                    self._tree.add(process.pid)
                    self._processes.append(process)
            on_error.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        """Idle processes get some time to close their envs."""
        try:
            self._tree.find_descendants()
            if self.is_idle:
                self._send_arguments(_CLOSE)
                deadline = time.monotonic() + SECONDS_TO_CLOSE
                for process in self._processes:
                    process.join(max(deadline - time.monotonic(), 0))
        finally:
            self._kill()

    def _kill(self) -> None:
        self._tree.kill()
        for process in self._processes:
            process.join()
        for pipe in self._pipes:
            pipe.close()

    def start(self) -> None:
        super().start()
        self._has_started = True
        self._tree.find_descendants()

    def _died(self) -> ChildProcessError:
        if self._has_started:
            return super()._died()
        return ChildProcessError(
            f"A {self.role} died as it started. A script must be in a file, with its call to train "
            'under `if __name__ == "__main__":`.'
        )

    def _send_jobs(self) -> None:
        for pipe, job in zip(self._pipes, self._dumped, strict=False):
            with suppress(OSError):  # _replies reports a death
                pipe.send_bytes(job)
        self._dumped = []

    def _send_arguments(self, arguments: bytes) -> None:
        if self._has_dead() and arguments != _CLOSE:  # a helper may hold its pipe, and never read
            raise self._died()
        for pipe in self._pipes:
            with suppress(OSError):
                pipe.send_bytes(arguments)

    def _replies(self) -> Iterator[tuple[int, bytes]]:
        waiting = dict(enumerate(self._pipes))
        while waiting:
            ready = wait(list(waiting.values()), _SECONDS_BETWEEN_LOOKS)
            if not ready and self._has_dead():  # a helper that it forked holds its pipe open
                raise self._died()
            for place in [place for place, pipe in waiting.items() if pipe in ready]:
                try:
                    reply = waiting.pop(place).recv_bytes()
                except (EOFError, OSError):
                    raise self._died() from None
                yield place, reply

    def _has_dead(self) -> bool:
        return not all(process.is_alive() for process in self._processes)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Kill all as soon as one dies, for a caller that waits on connections of its own.

        The helpers that a dead process has forked would keep those connections open for ever.
        """
        over = threading.Event()

        def watch() -> None:
            while not over.wait(_SECONDS_BETWEEN_LOOKS):
                self._tree.find_descendants()
                if self._has_dead():
                    self._tree.kill()

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()


def _serve(pipe: Connection, name: str, job: Job[object] | None) -> None:
    """The life of a process. The pool's owner says when it stops, and it ends with the owner."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    member = Member(name)
    try:
        pipe.send_bytes(member.start(job or pipe.recv_bytes()))
        while (arguments := pipe.recv_bytes()) != _CLOSE:
            pipe.send_bytes(member.answer(arguments))
    except (EOFError, OSError):  # the owner has died
        _end_with_helpers()
    member.close()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _end_with_helpers()


def _end_with_helpers() -> None:
    try:
        tree = ProcessTree()
        for child in psutil.Process().children():
            tree.add(child.pid)
        tree.kill()
    finally:
        os._exit(1)


class ProcessTree:
    """Processes that we started, and their descendants.

    psutil knows a process by its id and its start time, so none that reuses an id is signalled.
    """

    def __init__(self) -> None:
        self._processes: set[psutil.Process] = set()

    def add(self, pid: int) -> None:
        """``pid`` must not have been waited for yet, as it may then be another's."""
        with suppress(psutil.NoSuchProcess):
            self._processes.add(psutil.Process(pid))

    def find_descendants(self) -> None:
        """Call this while the parents live, since nothing leads to an orphan."""
        for process in list(self._processes):
            with suppress(psutil.NoSuchProcess):
                self._processes.update(process.children(recursive=True))

    def kill(self) -> None:
        """Kill them all, and wait for as long as that takes."""
        self.find_descendants()
        killed = []
        for process in self._processes:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
                killed.append(process)
        # psutil's own wait would take the exit codes from multiprocessing and subprocess.
        while any(map(is_alive, killed)):
            time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far, and acts on one at the end. A second acts at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received:
            _leave(number)
        received.append(number)

    main = threading.current_thread() is threading.main_thread()
    # What the host program ignores, as nohup-like launchers do, stays ignored.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, note) for number in numbers if main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        _leave(received[0])
