"""Distributes jobs over Ray workers. Results return to the driver process, which alone writes them."""

import logging
import os
import pickle
import secrets
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from counterlens.errors import CounterlensError, import_extra


def map_distributed[Job, Result](
    create_handler: Callable[[], Callable[[Job], Iterable[Result]]], jobs: Sequence[Job], worker_count: int | None
) -> Generator[Result]:
    """Yield the results of `jobs` from `worker_count` Ray workers, or from this process if it is None.

    Each worker calls `create_handler` once, and then calls the handler with each of its jobs.
    """
    if not jobs:
        return
    if not worker_count:
        handler = create_handler()
        yield from (result for job in jobs for result in handler(job))
        return
    with _connect_to_cluster() as ray:
        pool = ray.data.ActorPoolStrategy(size=min(worker_count, len(jobs)), max_tasks_in_flight_per_actor=2)
        # Pickled whole, since Ray Data would take a job apart into columns.
        rows = ray.data.from_items([{"job": ray.cloudpickle.dumps(job)} for job in jobs], override_num_blocks=len(jobs))
        result_dataset = rows.map(
            _Worker, fn_constructor_args=(create_handler,), compute=pool, **_compute_worker_resources(ray, worker_count)
        )
        for batch in result_dataset.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
            for results in map(pickle.loads, batch["results"].to_pylist()):
                if isinstance(results, CounterlensError):
                    raise results
                yield from results


class _Worker:
    """A Ray actor. If it dies, Ray restarts it and resubmits its jobs."""

    def __init__(self, create_handler: Callable[[], Callable[[Any], Iterable[Any]]]) -> None:
        self._create_handler = create_handler
        self._handler: Callable[[Any], Iterable[Any]] | None = None

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        from ray.cloudpickle import dumps

        try:
            self._handler = self._handler or self._create_handler()
            return {"results": dumps(list(self._handler(pickle.loads(row["job"]))))}
        except CounterlensError as error:  # sent as a result, so that the user sees its one line
            return {"results": dumps(error)}


def _compute_worker_resources(ray: Any, worker_count: int) -> dict[str, float]:
    """Return each worker's equal share of the CPUs and GPUs, capped at one node's resources."""
    node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def get_share(resource_name: str) -> float:
        counts = [resources.get(resource_name, 0) for resources in node_resources]
        size = min(sum(counts) / worker_count, max(counts))
        return int(size) or int(size * 100) / 100

    return {"num_cpus": get_share("CPU"), "num_gpus": min(get_share("GPU"), 1)}


def _create_local_cluster_environment() -> dict[str, str]:
    """Return the variables for a loopback-only cluster with a random token, no usage reports and normal priority."""
    authentication = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return authentication | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",
    }


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables`, and on exit restore the whole environment, which Ray also changes."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def _connect_to_cluster() -> Iterator[Any]:
    """Connect to the cluster at RAY_ADDRESS, or else to a new one that only this machine can reach."""
    address = os.environ.get("RAY_ADDRESS")
    variables = {"RAY_BACKEND_LOG_LEVEL": "fatal"} | ({} if address else _create_local_cluster_environment())
    with _override_environment(variables), tempfile.TemporaryDirectory() as home:
        ray = import_extra("ray", "ray")
        options = {"logging_level": logging.ERROR, "log_to_driver": False}
        if address:
            ray.init(address, **options)
        else:
            # Without this file in its home, Ray asks the clouds' metadata addresses where it is running.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            runtime_env = {"env_vars": {"HOME": str(Path.home())}}
            with _override_environment({"HOME": home}):
                ray.init("local", include_dashboard=False, runtime_env=runtime_env, **options)
        try:
            context = import_extra("ray.data", "ray").DataContext.get_current()
            context.enable_progress_bars = False
            context.execution_options.preserve_order = True
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            yield ray
        finally:
            ray.shutdown()
