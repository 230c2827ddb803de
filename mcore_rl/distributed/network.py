"""Where processes listen. Left to itself, torch listens on every interface, or on that of the host's name."""

import socket

import psutil
import torch.distributed as dist


def serve_store(host: str) -> dist.TCPStore:
    """Hosts a store at this address alone, on a free port."""
    with socket.create_server((host, 0), backlog=4096) as server:
        port = server.getsockname()[1]
        return dist.TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=server.detach())


def interface_of(host: str) -> str | None:
    """Returns the name of this machine's network interface that has the address, if one has."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(one.address == host for one in addresses)), None)
