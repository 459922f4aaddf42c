"""Running tasks on a Ray cluster. Ray is imported only here, and only on first use.

Ray's joblib backend would not do: it returns no result until all are done, so none could be cached as it arrives,
and its workers end with each call, and their loaded models with them.
"""

import importlib
import logging
import os
import pickle
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import cache
from importlib import metadata
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import urlsplit

from latentcert.errors import InputError, LatentcertError, missing_extra
from latentcert.workers.machine import thread_limits

T = TypeVar("T")
R = TypeVar("R")

# One item to work on, and one more so that no worker waits for the driver or for a slower neighbour.
_ITEMS_A_WORKER = 2
_RETRIES = 3
_WATCH_SECONDS = 5.0
_CONNECT_SECONDS = 3.0
# A client's first words in HTTP/2, which a gRPC server answers with a frame of the type SETTINGS.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS = b"\x04"
_WAY_OUT = "Give the host:port that `ray start --head` printed, and run this on a node of the cluster."

_our_connections: dict[str, str] = {}
"""The address of each connection that we made, by Ray's id for the connection."""


def run_on_cluster(function: Callable[[T], R], items: Iterable[T], address: str, gpu: bool) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order, computed on the cluster. Only a few items are sent at a time."""
    ray = connect(address)
    # Without max_calls, Ray ends a GPU worker after each task, and its loaded model with it.
    call = ray.remote(max_calls=0)(_serve).options(
        num_cpus=1, num_gpus=int(gpu), max_retries=_RETRIES, runtime_env={"env_vars": thread_limits(1)}
    )
    waiting = iter(items)
    pending: deque[Any] = deque()
    try:
        while True:
            # Counted anew at each turn, because nodes come and go.
            room = _ITEMS_A_WORKER * _worker_count(ray, address, gpu) - len(pending)
            for item in islice(waiting, max(room, 0)):
                pending.append(call.remote(_version(), ray.cloudpickle.dumps((function, item))))
            if not pending:
                return
            if ray.wait([pending[0]], timeout=_WATCH_SECONDS)[0]:
                yield _fetch(ray, pending.popleft())
    finally:
        for abandoned in pending if ray.is_initialized() else ():
            ray.cancel(abandoned)


def connect(address: str) -> Any:
    """Return the module `ray`, connected to the cluster. The connection stays open, as loaded models end with it."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        raise missing_extra("ray", "Working on a cluster") from error
    # A connection that the user made serves for any address, and is never closed.
    if ray.is_initialized() and _our_connections.get(_connection_id(ray), address) == address:
        return ray
    if address != "auto":
        _require_ray_at(address)
    ray.shutdown()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray has a type for each of versions, tokens and missing nodes.
        ray.shutdown()
        reason = " ".join(str(error).split())
        raise InputError(f'The Ray cluster at "{address}" cannot be joined ({reason}). {_WAY_OUT}') from error
    _our_connections[_connection_id(ray)] = address
    return ray


def _connection_id(ray: Any) -> str:
    """A name for the present connection to Ray, which differs after each `ray.init`."""
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def _require_ray_at(address: str) -> None:
    """Raise an `InputError` within seconds unless a Ray server answers at the address. Ray would try for minutes."""
    try:
        place = urlsplit(address if "://" in address else f"ray://{address}")
        host, port = (place.hostname, place.port) if place.scheme == "ray" else (None, None)
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f'"{address}" is not the address of a Ray cluster. {_WAY_OUT}')
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as server:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            server.sendall(_GREETING)
            reason = None if server.recv(4, socket.MSG_WAITALL)[3:] == _SETTINGS else "something else does"
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    if reason:
        raise InputError(f'No Ray cluster answers at "{address}" ({reason}). {_WAY_OUT}')


def _worker_count(ray: Any, address: str, gpu: bool) -> int:
    """How many tasks the cluster can run at once. Zero is an `InputError`, since Ray would wait for ever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    count = sum(int(min(node.get("CPU", 0), node.get("GPU" if gpu else "CPU", 0))) for node in nodes)
    if not count:
        lack = "a GPU and a CPU. Add one, or use --device cpu" if gpu else "a CPU. Add one"
        raise InputError(f'The Ray cluster at "{address}" has no node that offers {lack}.')
    return count


def _fetch(ray: Any, result: Any) -> Any:
    """Return a finished task's result, or raise its failure as an error that a user can act on."""
    errors = ray.exceptions
    try:
        return pickle.loads(ray.get(result))
    except errors.RayTaskError as error:
        if isinstance(error.cause, LatentcertError):
            raise error.cause from None
        if isinstance(error.cause, ImportError) or "failed to import on the worker" in str(error.cause):
            reason = str(error.cause).strip().rpartition("\n")[2]
            raise InputError(
                f"A Ray worker cannot load its task ({reason}). "
                "Install latentcert, its extras and your own modules on every node."
            ) from error
        raise
    except errors.RayError as error:
        # Like a full disk, this is no fault of the study, so the run folder must be kept.
        raise ChildProcessError(
            f"The Ray cluster lost a task for good ({type(error).__name__}). "
            "If workers run out of memory, start the nodes with a lower --num-cpus"
        ) from error


@cache
def _version() -> str:
    """The version of latentcert that is installed on this machine."""
    return metadata.version("latentcert")


def _serve(version: str, pickled: bytes) -> bytes:
    """Run a pickled function and item on a worker, and return the pickled result. Refuse another version's task.

    Bytes travel both ways, since arrays sent as they are would be read-only and pin Ray's shared memory.
    """
    if version != _version():
        raise InputError(
            f"A Ray node has latentcert {_version()}, and this process {version}. Install one version everywhere."
        )
    function, item = pickle.loads(pickled)
    return pickle.dumps(function(item), pickle.HIGHEST_PROTOCOL)
