"""Starting the server's trainer and engines, and serving until a signal comes."""

import asyncio
import json
import os
import secrets
import socket
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path

import uvicorn

from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.locate import model_folder, read_json
from mcore_rl.bridges.lora import Lora
from mcore_rl.bridges.source import Source
from mcore_rl.distributed.ray import cluster
from mcore_rl.distributed.ray.placement import place
from mcore_rl.distributed.shutdown import handling_signals
from mcore_rl.errors import UserError
from mcore_rl.inference.engines import require_startable
from mcore_rl.inference.pool import EnginePool
from mcore_rl.inference.transfer.files import FileWeights
from mcore_rl.jobs.preflight import local_cluster
from mcore_rl.jobs.prepare import load_renderer
from mcore_rl.jobs.serve.agreement import check_adapters
from mcore_rl.jobs.serve.api import make_app
from mcore_rl.jobs.serve.sampling import Samplers
from mcore_rl.jobs.serve.service import Service
from mcore_rl.jobs.serve.settings import check_keys, for_serving
from mcore_rl.jobs.serve.store import Store
from mcore_rl.jobs.serve.training import Training
from mcore_rl.jobs.serve.wire import Bounds
from mcore_rl.recipe import Recipe, require
from mcore_rl.recipe.layout import world_size
from mcore_rl.run.folder import folder_of, replace_file
from mcore_rl.trainer.remote import RemoteTrainer
from mcore_rl.trainer.tenants import TenantRank
from mcore_rl.utils.logs import announced, log
from mcore_rl.utils.processes import reaping

KEY, MARKER = "MCORE_RL_API_KEY", "server.json"


def run_serve(recipe: Recipe, host: str, port: int, names: Sequence[str]) -> None:
    given = os.environ.pop(KEY, "")  # no process that we start needs it
    if given and not given.startswith("tml-"):
        raise UserError(f"{KEY} has to begin with tml-, or Tinker's client refuses it.")
    key = given or f"tml-{secrets.token_urlsafe(24)}"
    with handling_signals() as shutdown, reaping(), ExitStack() as stack:
        gpus = cluster.count_gpus(recipe.ray.address, stack)
        require(recipe, "model.path", "output")
        check_keys(recipe)
        source = open_model(recipe.model.path)
        recipe, lora, spec = for_serving(recipe, source, gpus, local_cluster(gpus, samples=True))
        require_startable(spec)
        source.verify()
        renderer, listener = load_renderer(recipe, source), stack.enter_context(_listen(host, port))
        store = _open_store(recipe, source, lora, stack)
        loop = cluster.start(recipe.ray.address, gpus, stack)
        trainer_slots, engine_slots = place(recipe.rollout, world_size(recipe.parallel), gpus > 0, recipe.parallel)
        ranks = stack.enter_context(closing(RemoteTrainer(loop, trainer_slots, TenantRank)))
        pool = stack.enter_context(closing(EnginePool(loop, spec, engine_slots)))
        loop.wait(_start(recipe, ranks, pool, lora))

        path, bounds = Path(recipe.model.path).expanduser(), Bounds(source.model.vocab_size, spec.context)
        known = list(dict.fromkeys([*names, recipe.model.path, *([str(path.resolve())] if path.exists() else [])]))
        tokenizer = str(source.folder.resolve()) if path.exists() else recipe.model.path
        parts = Training(ranks, lora, spec, store), Samplers(pool, renderer, bounds, store)
        service = Service(known, tokenizer, bounds, store, *parts)
        server = uvicorn.Server(
            uvicorn.Config(make_app(service, key), lifespan="off", log_config=None, log_level="error")
        )
        server.capture_signals = nullcontext  # type: ignore[assignment]
        listener.listen(4096)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log.info(f"Serving {known[0]}: up to rank {lora.rank} on {', '.join(lora.targets)}, and {spec.context} tokens.")
        print(
            f"export TINKER_BASE_URL={address} TINKER_TELEMETRY=0 TINKER_API_KEY={f'${KEY}' if given else key}",
            flush=True,
        )

        async def serve() -> None:
            await asyncio.gather(server.serve([listener]), service.sweep())

        # A signal must no longer raise wherever it arrives: uvicorn takes that for a failed request, and goes on.
        shutdown.on_request(loop.interrupt)
        shutdown.wait_for_save()
        loop.wait_unless_interrupted(serve())


def _listen(host: str, port: int) -> socket.socket:
    """The port is ours from now on, but refuses connections until the server is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
    return listener


def _open_store(recipe: Recipe, source: Source, lora: Lora, stack: ExitStack) -> Store:
    """Saved states fit only the model, the rank and the targets that they were saved with."""
    folder = folder_of(recipe)
    marker = folder.path / MARKER
    own = {
        "model.path": source.fingerprint(),
        "lora.rank": lora.rank,
        "lora.targets": lora.targets,
        "lora.base": lora.base,
    }
    if not marker.exists() and any(path.name != ".lock" for path in folder.path.glob("*")):
        raise UserError(f"{folder.path} has files, and is no server's folder. Change output.")
    stack.enter_context(folder.locked())
    store = Store(folder.path.absolute())
    if store.checkpoints() and (changed := [name for name, value in read_json(marker).items() if own[name] != value]):
        raise UserError(f"What is saved in {folder.path} is for another {changed[0]}. Restore it, or change output.")
    replace_file(marker, json.dumps(own))
    return store


async def _start(recipe: Recipe, ranks: RemoteTrainer[TenantRank], pool: EnginePool, lora: Lora) -> None:
    built = asyncio.ensure_future(
        announced("Loading the trainer", ranks.start(replace(recipe, output=""), pool.spec.source, None))
    )
    await announced("Starting vLLM", pool.start(built))
    await pool.update_weights(FileWeights(pool.spec, model_folder(recipe.model.path), None, lora.base))
    with tempfile.TemporaryDirectory(prefix=".check-", dir=folder_of(recipe).path) as folder:
        await check_adapters(ranks, pool, lora, Path(folder).absolute())
