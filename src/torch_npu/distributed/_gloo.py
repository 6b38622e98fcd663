"""Makes the Gloo group that carries an hccl group's bytes. The native module calls it."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_npu._compat.c10d import gloo_group

_Gloo: Any = dist.ProcessGroupGloo


def _address_towards_master() -> str | None:
    """This host's address on the route to MASTER_ADDR. Its own name often means loopback."""
    try:
        family, *_, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(master)  # only chooses the route: nothing is sent
            address: str = probe.getsockname()[0]
    except (KeyError, OSError):
        return None
    return None if ipaddress.ip_address(address).is_loopback else address


def _devices(on_one_host: bool) -> list[Any]:
    if on_one_host:
        return [_Gloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [_Gloo.create_device(interface=name, lazy_init=False) for name in names.split(",")]
    if address := os.environ.get("HCCL_IF_IP") or _address_towards_master():
        return [_Gloo.create_device(hostname=address, lazy_init=False)]
    return [_Gloo.create_default_device(lazy_init=False)]


def connect(store: dist.Store, rank: int, size: int, on_one_host: bool, timeout: timedelta) -> Any:
    return gloo_group(store, rank, size, _devices(on_one_host), timeout)
