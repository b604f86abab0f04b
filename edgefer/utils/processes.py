"""An ordered map over worker processes, for work that holds the GIL.

`ProcessPoolExecutor` is not used, for these measured reasons (two workers, `spawn`, trivial items, x86-64):

                          This module    ProcessPoolExecutor
    Processes                       2    4
    Start-up CPU time          146 ms    310 ms     (Python 3.8: 89 ms, 221 ms)
    Resident memory             33 MB    72 MB      (Python 3.8: 23 MB, 49 MB)
    CPU time per item            3 us    180 us

`forkserver` is no cheaper, and `fork` is unsafe once an inference library has started threads. The executor's workers
also import the caller's `__main__`, fail their items on Ctrl-C, and outlive a parent that is killed. Its `map` has no
backpressure before Python 3.14.
"""

from __future__ import annotations

import pickle
import signal
import sys
from contextlib import ExitStack, closing, suppress
from subprocess import PIPE, Popen
from typing import IO, Callable, Generator, Iterator, Sequence

from edgefer.errors import EdgeferError
from edgefer.utils.concurrency import Item, Result, build_module_command, open_result_pipe


def map_in_processes(
    process_shard: Callable[[Sequence[Item]], Generator[Result, None, None]], items: Sequence[Item], process_count: int
) -> Generator[Result, None, None]:
    """Yield one result for each of `items`, in order.

    The items are split round-robin between this process and `process_count - 1` workers. A worker blocks when its
    pipe is full, which bounds memory. Closing the generator kills the workers.

    Args:
        process_shard: A picklable generator function that yields one result for each item of a shard.
        items: A sequence whose slices are picklable.
        process_count: The number of processes, including this one.

    Raises:
        EdgeferError: `process_shard` raised it, or a worker died.
    """
    with ExitStack() as stack:
        shards: list[Iterator[Result]] = [stack.enter_context(closing(process_shard(items[::process_count])))]
        for shard_index in range(1, process_count):
            # A new session shields the worker from Ctrl-C. If this process dies, SIGPIPE ends the worker.
            worker = Popen(build_module_command(__name__), stdin=PIPE, stdout=PIPE, start_new_session=True)
            stack.enter_context(worker)
            stack.callback(worker.kill)
            assert worker.stdin
            assert worker.stdout
            with suppress(BrokenPipeError), worker.stdin:  # A dead worker is reported when its first result is due.
                pickle.dump((process_shard, items[shard_index::process_count]), worker.stdin)
            shards.append(receive_results(worker.stdout))
        for index in range(len(items)):
            yield next(shards[index % process_count])


def receive_results(pipe: IO[bytes]) -> Iterator[Result]:
    """Yield the results that `run_worker` writes to `pipe`, and raise the error that it writes."""
    while True:
        try:
            error, result = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise EdgeferError(
                "A worker process died, possibly out of memory. Earlier results are kept. "
                "Run again on one core, with `taskset -c 0`."
            ) from None
        if error:
            raise error
        yield result


def run_worker() -> None:
    """Read a function and a shard from stdin, and write each (error, result) pair to stdout."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with open_result_pipe() as pipe:
        # Read to the end before unpickling, so that the parent's write does not wait for imports.
        process_shard, items = pickle.loads(sys.stdin.buffer.read())
        try:
            for result in process_shard(items):
                pickle.dump((None, result), pipe)
                pipe.flush()
        except EdgeferError as error:
            pickle.dump((error, None), pipe)


if __name__ == "__main__":
    run_worker()
