"""A bounded thread pool for keyed jobs, a writer lock, and a JSON Lines results file."""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from counterlens.errors import SetupError
from counterlens.runtime.files import append_bytes, write_atomically

MAX_BYTES_IN_FLIGHT = 64 * 2**20
ProgressCallback = Callable[[int, int], None]  # receives the completed count and the total count


def run_jobs[Job, Result](
    jobs: Iterable[tuple[str, Job]],
    function: Callable[[Job], Result],
    done: Container[str],
    workers: int = 1,
    get_byte_count: Callable[[Job], int] = lambda job: 0,
) -> Iterator[tuple[str, Result]]:
    """Call `function` on the `jobs` whose key is not in `done`, on `workers` threads. Yield in completion order.

    No job starts while the running ones hold `MAX_BYTES_IN_FLIGHT`, as `get_byte_count` measures them.
    """
    remaining = ((key, job) for key, job in jobs if key not in done)
    keys: dict[Future[Result], str] = {}
    byte_counts: dict[Future[Result], int] = {}
    pool = ThreadPoolExecutor(workers)
    try:
        while True:
            while len(keys) < workers and sum(byte_counts.values()) < MAX_BYTES_IN_FLIGHT:
                if (entry := next(remaining, None)) is None:
                    break
                key, job = entry
                future = pool.submit(function, job)
                keys[future] = key
                byte_counts[future] = get_byte_count(job)
            if not keys:
                return
            future = next(as_completed(keys))
            del byte_counts[future]
            yield keys.pop(future), future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def acquire_writer_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`. Raise `SetupError` if another process holds it."""
    target = path.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise SetupError(f"{path}: another run is writing it; wait for that one to end") from error
    try:
        yield
    finally:
        lock.release()


class JsonlWriter:
    """An unbuffered JSON Lines file of result rows at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        """Return the rows, without a last line that a crash truncated."""
        data = self.path.read_bytes() if self.path.exists() else b""
        *lines, last_line = data.split(b"\n")
        rows = [_parse_row(line) for line in lines if line.strip()]
        last_row = _parse_row(last_line)
        is_truncated = last_row is None and last_line.startswith(b'{"id"'[: len(last_line)])
        if not is_truncated:
            rows.append(last_row)
        if None in rows:
            raise SetupError(f"{self.path}: exists and is not a results file; choose another, or use --overwrite")
        return [row for row in rows if row is not None]

    def rewrite(self, rows: Iterable[dict[str, Any]]) -> None:
        """Replace the file with `rows`."""
        write_atomically(self.path, "".join(map(format_json_line, rows)).encode())

    def append(self, row: dict[str, Any]) -> None:
        """Append `row` to the file."""
        append_bytes(self.path, format_json_line(row).encode())


def format_json_line(row: Any) -> str:
    """Return `row` as one line of JSON."""
    return json.dumps(row) + "\n"


def _parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "id" in row else None
