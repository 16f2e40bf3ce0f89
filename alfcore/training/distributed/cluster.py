"""The connection to Ray: the caller's own, one to a cluster, or a private Ray on this machine."""

import contextlib
import os
import signal
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

from alfcore.extras import require

NO_PROBED_RESOURCES = {"TPU": 0}
"""Ray would ask a cloud's metadata server about any TPU that it finds."""
_PRIVATE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means loopback, on any system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # or any other program on the machine would starve the actors
}


class Cluster(NamedTuple):
    """The module `ray` while it is connected, and whether alfcore has started that Ray itself."""

    ray: Any
    is_private: bool

    @property
    def address(self) -> str:
        return str(self.ray.get_runtime_context().gcs_address)

    def start(self, kind: type, resources: Mapping[str, float], *args: Any, **options: Any) -> Any:
        """The handle of a new instance of `kind`, in a process that has these resources."""
        others = dict(resources)
        options |= {"num_cpus": others.pop("CPU", 0), "num_gpus": others.pop("GPU", 0)}
        options |= {"memory": others.pop("memory", None), "resources": others}
        return self.ray.remote(kind).options(**options).remote(*args)


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[Cluster]:
    """Connect to the cluster at `address`, or start a private Ray, for the length of the block.

    A connection that the caller has made with `ray.init` is used as it is, and stays open.
    """
    ray = require("ray", "ray")
    if ray.is_initialized():
        own = Cluster(ray, is_private=False)
        if address not in (None, "auto", own.address):
            raise ValueError(f"ray_address is {address!r}, but Ray is connected to {own.address}.")
        yield own
        return
    try:
        with _keeping_sigterm():
            _join(ray, address) if address else _start_privately(ray)
        yield Cluster(ray, is_private=not address)
    finally:
        ray.shutdown()


@contextlib.contextmanager
def on_loopback_only() -> Iterator[None]:
    """Nodes that start in the block listen on loopback, and contact no other machine."""
    with (
        mock.patch.dict(os.environ, _PRIVATE_SETTINGS),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, this server probes for a cloud provider.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _start_privately(ray: Any) -> None:
    # The actors inherit this, and so import what this process can.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with on_loopback_only(), mock.patch.dict(os.environ, PYTHONPATH=path):
        options = {"include_dashboard": False, "resources": dict(NO_PROBED_RESOURCES)}
        ray.init("local", logging_level="error", **options)


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level="error", runtime_env={"py_modules": _own_modules()})
    except ConnectionError as error:
        error.add_note(f"ray_address is {address!r}. Leave it out to use this machine alone.")
        raise


def _own_modules() -> list[ModuleType]:
    """The imported packages that pip has not installed, and that other nodes therefore lack."""
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    folders = [Path(folder).resolve() for folder in installed]

    def is_own(name: str, module: ModuleType) -> bool:
        spec = getattr(module, "__spec__", None)
        if not spec or spec.name != name or "." in name or name == "__main__":
            return False
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
        paths = [Path(place).resolve() for place in places]
        is_installed = any(path.is_relative_to(folder) for path in paths for folder in folders)
        return len(paths) == 1 and not is_installed

    return [module for name, module in list(sys.modules.items()) if is_own(name, module)]


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray's handler would end the process before the run is saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
