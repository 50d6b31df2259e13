"""Where an external simulator runs: in this process, in local processes, or on a cluster."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import multiprocessing.connection
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_CLUSTER_POLL_SECONDS = 1.0
_DISCONNECTION_ERRORS = (EOFError, OSError)

type Job = tuple[int, Any]
"""An index, and the task's other argument or its result."""

type MapJobs = Callable[[Iterable[Job]], Iterator[Job]]


@dataclasses.dataclass(frozen=True)
class Termination:
    """The result of a job whose process ended before it returned."""

    reason: str
    is_crash: bool = True


@contextlib.contextmanager
def open_workers(task: Callable, workers: int, timeout: float | None) -> Iterator[MapJobs]:
    """Yield a function that runs ``task(index, argument)`` on jobs, and yields their results in any order.

    It takes jobs only as workers become free, so a lazy iterable can end early.
    """
    import joblib  # slow to import

    backend = joblib.parallel.get_active_backend()[0]
    is_local = isinstance(backend, joblib.parallel.LokyBackend)
    if timeout is not None and not is_local:
        raise ValueError(
            f"timeout={timeout} needs joblib's default backend, since {type(backend).__name__} cannot stop "
            "a run. Enforce the limit in the simulator, for example with subprocess.run(timeout=...)."
        )
    if type(backend).__name__ == "DaskDistributedBackend":
        yield functools.partial(_map_on_dask, task, backend)
    elif is_local and ((count := joblib.effective_n_jobs(workers)) > 1 or timeout is not None):
        # As joblib does, divide the cores among the workers' BLAS and OpenMP thread pools.
        thread_count = str(max(joblib.cpu_count() // count, 1))
        environment = {name: os.environ.get(name, thread_count) for name in backend.MAX_NUM_THREADS_VARS}
        if backend.inner_max_num_threads is not None:
            environment = dict.fromkeys(environment, str(backend.inner_max_num_threads))
        with contextlib.closing(_ProcessPool(task, count, timeout or math.inf, environment)) as pool:
            yield pool.map_jobs
    else:
        yield lambda jobs: joblib.Parallel(workers, return_as="generator_unordered")(
            joblib.delayed(lambda index, argument: (index, task(index, argument)))(*job) for job in jobs
        )


def _map_on_dask(task: Callable, backend: Any, jobs: Iterable[Job]) -> Iterator[Job]:
    """``joblib.Parallel`` would count the cluster's cores only once, and hang after a worker's crash."""
    from distributed import KilledWorker

    executor = backend.client.get_executor(pure=False, **backend.submit_kwargs)
    jobs = iter(jobs)
    running: dict[concurrent.futures.Future, int] = {}
    try:
        while True:
            # Queued tasks hide the latency, and make an adaptive cluster grow.
            capacity = 2 * max(sum(backend.client.nthreads().values()), 1)
            for job in itertools.islice(jobs, max(capacity - len(running), 0)):
                running[executor.submit(task, *job)] = job[0]
            if not running:
                return
            for future in concurrent.futures.wait(running, _CLUSTER_POLL_SECONDS, "FIRST_COMPLETED").done:
                is_crash = isinstance(future.exception(), KilledWorker)
                yield running.pop(future), Termination("killed its worker") if is_crash else future.result()
    finally:
        executor.shutdown(wait=False)  # cancels what is left


@dataclasses.dataclass(eq=False)
class _Worker:
    process: Any
    connection: Any
    index: int | None = None  # of its job
    deadline: float | None = None  # set once the job has begun


@dataclasses.dataclass
class _ProcessPool:
    """Loky processes with one job each.

    Loky's own pool answers one crash by killing every worker, and does not say which job caused it.
    """

    task: Callable
    size: int
    timeout: float
    environment: dict[str, str]
    workers: list[_Worker] = dataclasses.field(default_factory=list)

    def map_jobs(self, jobs: Iterable[Job]) -> Iterator[Job]:
        jobs = iter(jobs)
        while True:
            idle = [worker for worker in self.workers if worker.index is None]
            for job in itertools.islice(jobs, len(idle) + self.size - len(self.workers)):
                worker = idle.pop() if idle else self._start_worker()
                worker.index, worker.deadline = job[0], None
                worker.connection.send(job)
            busy = {worker.connection: worker for worker in self.workers if worker.index is not None}
            if not busy:
                return
            # The cap keeps the wait finite, as the operating system requires.
            delay = min(60, *((worker.deadline or math.inf) - time.monotonic() for worker in busy.values()))
            ready = multiprocessing.connection.wait(busy, max(delay, 0))
            now = time.monotonic()
            for connection, worker in busy.items():
                if connection in ready:
                    yield from self._receive_message(worker)
                elif now >= (worker.deadline or math.inf):
                    assert worker.index is not None
                    self._stop_worker(worker)
                    yield worker.index, Termination(f"exceeded timeout={self.timeout}", is_crash=False)

    def close(self) -> None:
        for worker in self.workers:
            if worker.index is None:
                worker.connection.close()  # it then exits normally, and flushes its output
        for worker in list(self.workers):
            worker.process.join(5 if worker.index is None else 0)
            self._stop_worker(worker)

    def _start_worker(self) -> _Worker:
        from joblib.externals.loky.backend import get_context, reduction

        # Nested, so that it is pickled by value and the worker need not import JAX.
        def serve_jobs(connection: Any, task: Callable) -> None:
            with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
                while True:
                    job = connection.recv()
                    connection.send(None)  # the timeout begins here, after the process's start-up
                    connection.send_bytes(reduction.dumps(task(*job)))

        context = get_context("loky")
        connection, remote = context.Pipe()
        with remote:
            process = context.Process(target=serve_jobs, args=(remote, self.task), env=self.environment)
            process.start()
        self.workers.append(_Worker(process, connection))
        return self.workers[-1]

    def _receive_message(self, worker: _Worker) -> Iterator[Job]:
        """A worker sends one message when it begins a job, and another with the result."""
        index = worker.index
        assert index is not None
        try:
            message = worker.connection.recv_bytes()
        except _DISCONNECTION_ERRORS:
            worker.process.join(1)
            self._stop_worker(worker)
            if worker.deadline is None:
                raise RuntimeError(
                    f"A worker exited with code {worker.process.exitcode} before it began run {index}. "
                    "The simulator must be picklable, and its modules importable; see the worker's output."
                ) from None
            yield index, Termination(f"killed its worker (exit code {worker.process.exitcode})")
            return
        if worker.deadline is None:
            worker.deadline = time.monotonic() + self.timeout
        else:
            worker.index = None
            yield index, pickle.loads(message)

    def _stop_worker(self, worker: _Worker) -> None:
        from joblib.externals.loky.backend.utils import kill_process_tree

        self.workers.remove(worker)
        if worker.process.is_alive():
            kill_process_tree(worker.process)  # with any subprocess that the simulator started
        worker.connection.close()
