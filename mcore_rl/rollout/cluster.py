"""The connection to Ray, and calls to its actors.

Ray reads its switches on import, so every module imports it only where it is used.
"""

import ipaddress
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mcore_rl.errors import RunError, UserError

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name it holds on Linux too. Without it, Ray swaps 127.0.0.1 for the machine's outward address."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextmanager
def connected(address: str | None, gpus: int = 0) -> Iterator[None]:
    """Join the cluster at `address`, or start a private one. Whatever this run started ends with the block."""
    local = address is None or is_loopback(address.rpartition(":")[0])
    if local and "ray" in sys.modules and any(os.environ.get(name) != value for name, value in LOOPBACK.items()):
        raise UserError(
            "Ray is already imported, and would listen widely. Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 first."
        )
    os.environ |= QUIET | (LOOPBACK if local else {})
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()  # it may hold the token of an earlier run in this process
    options: dict[str, Any] = {"logging_level": logging.ERROR} | ({"_node_ip_address": "127.0.0.1"} if local else {})
    with tempfile.TemporaryDirectory(prefix="mcore-rl-") as home, patch.dict(os.environ):
        try:
            if address is None:
                os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
                _start(home, gpus, options)
            else:
                try:
                    ray.init(address, **options)
                except (ConnectionError, ValueError) as error:
                    raise UserError(f"ray.address: cannot join a Ray cluster at {address}: {error}") from None
            yield
        finally:
            ray.shutdown()


def _start(home: str, gpus: int, options: dict[str, Any]) -> None:
    """Ray asks cloud metadata addresses where it runs, unless its home has a cluster config, and TPUs are counted."""
    import ray

    real_home = str(Path.home())
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
    with patch.dict(os.environ, HOME=home):
        ray.init(
            "local",
            num_cpus=1,  # actors claim none, and Ray would start an idle worker for each
            num_gpus=gpus,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=2**30,
            runtime_env={"env_vars": {"HOME": real_home}},
            **options,
        )


def write_timeline(path: Path) -> None:
    import ray

    ray.timeline(str(path))


async def result[T](call: Awaitable[T]) -> T:
    """Our own errors come back from an actor as they were raised."""
    from ray.exceptions import RayTaskError

    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, UserError | RunError):
            raise error.cause from None
        raise
