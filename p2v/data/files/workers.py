"""Reading on all cores, a bounded distance ahead of whoever takes the results."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from p2v.data.files.manifest import Entry, stamp
from p2v.errors import P2VError


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_groups(entries: Sequence[Entry], most_files: int, most_bytes: int = 1 << 24) -> list[list[Entry]]:
    groups: list[list[Entry]] = []
    filled = most_bytes
    for entry in entries:
        if filled >= most_bytes or len(groups[-1]) == most_files:
            groups.append([])
            filled = 0
        groups[-1].append(entry)
        filled += stamp(entry.path)[0]
    return groups


def in_parallel[Job, Result](function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
    """Results in the order of the jobs. Workers import the main module, so this is for commands only."""
    count = min(cores(), len(jobs), 32)
    if count < 2 or len(jobs) < 3:
        yield from map(function, jobs)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker)
    pending: deque[Future[Result]] = deque()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers: one thread each
    try:
        for job in jobs:
            pending.append(pool.submit(function, job))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise P2VError("A reading process was killed, likely for lack of memory. Split the largest files.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
