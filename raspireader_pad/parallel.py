"""Map a function over items on multiple threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor


def map_ordered[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield results in input order. Read-ahead is bounded, so memory use is constant.

    Threads suffice because image decoding, OpenCV and ONNX Runtime all release the GIL.
    """
    worker_count = os.process_cpu_count() or 1
    pending: deque[Future[R]] = deque()
    executor = ThreadPoolExecutor(worker_count)
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T], max_threads: int) -> list[R]:
    """Run a few short tasks on up to `max_threads` threads, including the calling thread.

    All threads are joined before returning. An executor is not used, because it rejects new tasks after the
    main thread has returned.
    """
    futures: list[Future[R]] = [Future() for _ in items]
    tasks = iter(list(zip(items, futures, strict=True)))  # a list iterator is thread-safe

    def run_tasks() -> None:
        for item, future in tasks:
            try:
                future.set_result(function(item))
            except Exception as error:
                future.set_exception(error)

    thread_count = min(max_threads, len(items), os.process_cpu_count() or 1)
    workers = [threading.Thread(target=run_tasks) for _ in range(thread_count - 1)]
    for worker in workers:
        worker.start()
    try:
        run_tasks()
    finally:
        for worker in workers:
            worker.join()
    return [future.result() for future in futures]
