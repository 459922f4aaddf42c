"""Reaching a Ray cluster. Ray is imported only here, and only on first use."""

import importlib
import logging
import os
import socket
from typing import Any
from urllib.parse import urlsplit

from latentcert.schema.errors import InputError, missing_extra

_PATIENCE_SECONDS = 3.0
# A client's first words in HTTP/2, which a gRPC server answers with a frame of the type SETTINGS.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS = b"\x04"
_WAY_OUT = "Give the host:port that `ray start --head` printed, and run this on a node of the cluster."

_ours: dict[str, str] = {}
"""The address that we connected to, by Ray's id for that connection."""


def connect(address: str) -> Any:
    """The module `ray`, connected. The connection stays open, since the workers' loaded models end with it."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        raise missing_extra("ray", "Working on a cluster") from error
    # A connection that the user made serves for any address, and is never closed.
    if ray.is_initialized() and _ours.get(_connection_id(ray), address) == address:
        return ray
    if address != "auto":
        _knock(address)
    ray.shutdown()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray has a type for each of versions, tokens and missing nodes.
        ray.shutdown()
        reason = " ".join(str(error).split())
        raise InputError(f'The Ray cluster at "{address}" cannot be joined ({reason}). {_WAY_OUT}') from error
    _ours[_connection_id(ray)] = address
    return ray


def _connection_id(ray: Any) -> str:
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    try:
        place = urlsplit(address if "://" in address else f"ray://{address}")
        host, port = (place.hostname, place.port) if place.scheme == "ray" else (None, None)
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f'"{address}" is not the address of a Ray cluster. {_WAY_OUT}')
    try:
        with socket.create_connection((host, port), _PATIENCE_SECONDS) as server:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            server.sendall(_GREETING)
            reason = None if server.recv(4, socket.MSG_WAITALL)[3:] == _SETTINGS else "something else does"
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    if reason:
        raise InputError(f'No Ray cluster answers at "{address}" ({reason}). {_WAY_OUT}')
