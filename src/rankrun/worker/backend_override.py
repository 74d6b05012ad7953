"""Overrides the process group backend that a script requests."""

from functools import partial
from typing import Any

from rankrun.worker import torch_internals

_BACKEND_SPECIFIC_PARAMETERS = ("pg_options", "device_id")


def override_backend(backend: str) -> None:
    """Patch `init_process_group` and `new_group` to create their groups with `backend`."""
    replaced_backends = {"none"}

    def rewrite_arguments(arguments: dict[str, Any], is_default_group: bool) -> None:
        requested = str(arguments.get("backend")).lower()
        if is_default_group:
            replaced_backends.add(requested)
        # A subgroup without a backend inherits the default group's. A gloo subgroup of an NCCL job keeps gloo.
        if is_default_group or requested in replaced_backends or "nccl" in requested:
            if requested != backend and "nccl" not in backend:
                arguments.update({name: None for name in _BACKEND_SPECIFIC_PARAMETERS if name in arguments})
            if is_default_group or requested != "none":
                arguments["backend"] = backend

    torch_internals.add_call_hook("init_process_group", partial(rewrite_arguments, is_default_group=True))
    torch_internals.add_call_hook("new_group", partial(rewrite_arguments, is_default_group=False))
