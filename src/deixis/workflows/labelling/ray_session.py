"""Connecting to a Ray cluster, or starting a private one that never leaves this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from deixis.core.errors import DeixisError, import_extra, translate_errors

LOCAL_ADDRESS = "local"


@contextmanager
def connect_ray(address: str) -> Iterator[Any]:
    """Yield the `ray` module, initialized. A session that is already running is used as it is."""
    with ExitStack() as stack:
        _override_variable(stack, "RAY_USAGE_STATS_ENABLED", "0")
        if address == LOCAL_ADDRESS:
            # Ray's processes then listen on loopback, and do not look for a route to the internet.
            _override_variable(stack, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        ray = import_extra("ray", "ray")
        if not ray.is_initialized():
            options = _disable_network_probes(stack) if address == LOCAL_ADDRESS else {}
            stack.callback(ray.shutdown)
            context = f"Cannot use Ray at {address}"
            with translate_errors(DeixisError, context, ValueError, RuntimeError):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        yield ray


def _disable_network_probes(stack: ExitStack) -> dict[str, Any]:
    """Override what Ray 2.61 has no option for, and return the `ray.init` options for the rest."""
    try:
        constants, node = (import_module(f"ray._private.{x}") for x in ("ray_constants", "node"))
        # The variable above is read on import, which may have happened already.
        _override_attribute(stack, constants, "ENABLE_RAY_CLUSTER", False)
        # The API server always runs UsageStatsHead, which queries the cloud metadata services
        # before it checks whether usage statistics are enabled.
        _override_attribute(stack, node.Node, "start_api_server", lambda *_, **__: None)
    except (ImportError, AttributeError) as error:
        raise DeixisError(
            "This version of Ray cannot be restricted to this machine. Start Ray yourself, and "
            "pass its address."
        ) from error
    return {"include_dashboard": False, "resources": {"TPU": 0}}  # TPU detection queries them too


def _override_attribute(stack: ExitStack, owner: object, name: str, value: object) -> None:
    """Raises AttributeError if `name` is missing, so a renamed attribute is never ignored."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _override_variable(stack: ExitStack, name: str, value: str) -> None:
    if name in os.environ:
        stack.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        stack.callback(os.environ.pop, name, None)
    os.environ[name] = value
