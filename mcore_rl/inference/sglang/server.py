"""Runs SGLang's HTTP server, with one more route, which calls a method of `Scheduler` on every rank.

Its `ServerArgs` come as JSON on the standard input, since a command line would show the key to all users.
"""

import asyncio
import json
import sys
from typing import Any

import zmq.asyncio
from sglang.srt.entrypoints.engine import init_tokenizer_manager
from sglang.srt.entrypoints.http_server import app, launch_server
from sglang.srt.managers.io_struct import RpcReqInput, async_sock_recv, async_sock_send
from sglang.srt.server_args import PortArgs, ServerArgs

from mcore_rl.inference.processes import exit_with_owner
from mcore_rl.inference.sglang.scheduler import run_scheduler
from mcore_rl.utils.processes import deaf_multiprocessing


def add_route(server_args: ServerArgs, port_args: PortArgs) -> Any:
    """SGLang's schedulers listen on this socket for calls, but its HTTP server does not use it."""
    socket, one_at_a_time = zmq.asyncio.Context().socket(zmq.DEALER), asyncio.Lock()
    socket.bind(port_args.rpc_ipc_name)

    @app.post("/ranks/{method}")
    async def call(method: str, body: dict[str, Any]) -> Any:
        async with one_at_a_time:
            await async_sock_send(socket, RpcReqInput(method=method, parameters={"json": json.dumps(body)}))
            return json.loads((await async_sock_recv(socket)).message)

    return init_tokenizer_manager(server_args, port_args)


if __name__ == "__main__":
    exit_with_owner()
    with deaf_multiprocessing():
        launch_server(ServerArgs(**json.load(sys.stdin)), add_route, run_scheduler)
