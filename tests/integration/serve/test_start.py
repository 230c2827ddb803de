"""What the server refuses before it starts anything, and the families that it serves."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import numpy as np
import pytest
import tinker

from mcore_rl.cli import main
from mcore_rl.errors import UserError
from mcore_rl.jobs.dry_run import ConfigSource
from mcore_rl.jobs.serve.fair import Fair
from mcore_rl.jobs.serve.settings import for_serving
from mcore_rl.planning.engine import estimate_engine
from mcore_rl.planning.memory import GIB
from mcore_rl.planning.nodes import Cluster
from mcore_rl.recipe import load_recipe
from tests.support.models import published
from tests.support.tinker_server import KEY, Server, datum, logprobs_of, text_batch


@pytest.fixture
def refusal(toys, tmp_path, capsys):
    def refuse(*arguments):
        (tmp_path / "serve.yaml").write_text(f"model: {{path: {toys('short')}}}\noutput: {tmp_path}/served")
        assert main(["serve", str(tmp_path / "serve.yaml"), *arguments]) == 2
        return capsys.readouterr().err

    return refuse


@pytest.mark.parametrize("setting", ["train.optimizer=muon", "rollout.engine=sglang", "parallel.fsdp=true"])
def test_a_key_that_would_have_no_effect_is_refused(refusal, setting):
    assert f"serve does not take {setting.partition('=')[0]}" in refusal(setting)


def test_a_key_that_the_client_cannot_send_is_refused(refusal, monkeypatch):
    monkeypatch.setenv("MCORE_RL_API_KEY", "hunter2")
    said = refusal()
    assert "has to begin with tml-" in said and "hunter2" not in said


def test_a_family_without_adapters_in_vllm_is_refused(refusal, toys):
    assert "no adapters for Kimi Linear" in refusal(f"model.path={toys('kimi')}")


def test_a_port_in_use_is_refused(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --host or --port" in refusal(f"--port={taken.getsockname()[1]}")


def test_a_folder_with_other_files_is_left_alone(refusal, tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/notes.txt").write_text("mine")
    assert "is no server's folder" in refusal("--port=0")
    assert [path.name for path in (tmp_path / "served").iterdir()] == ["notes.txt"]


def served(model, gpus, settings=""):
    source, cluster = ConfigSource(published(f"Qwen3.5-{model}")), Cluster(gpus, 80 * GIB, 8)
    recipe, _, spec = for_serving(load_recipe(None, settings.split()), source, gpus, cluster)
    return recipe, estimate_engine(spec, cluster.gpu_bytes)


@pytest.mark.parametrize(("model", "gpus"), [("4B", 1), ("9B", 1), ("27B", 4), ("35B-A3B", 8)])
def test_the_trainer_and_the_engines_are_given_room_beside_each_other(model, gpus):
    recipe, engine = served(model, gpus)
    layout = recipe.parallel
    trainer_gib = 2e9 * float(model.partition("B")[0]) / (layout.pp * max(layout.tp, layout.ep)) / GIB
    assert trainer_gib + 80 * recipe.rollout.gpu_memory < 72 and engine.sequences >= 8


def test_the_engine_does_not_get_memory_for_which_the_trainer_would_recompute_everything():
    recipe, _ = served("4B", 1, "data.max_length=512 rollout.max_new_tokens=2560 train.batch_size=16")
    assert recipe.rollout.gpu_memory < 0.7 and recipe.train.tokens_per_microbatch < 16384


def test_a_model_that_would_not_fit_twice_is_refused_and_a_given_key_is_kept():
    with pytest.raises(UserError, match="would not fit"):
        served("27B", 1)
    assert served("4B", 1, "rollout.gpu_memory=0.33")[0].rollout.gpu_memory == 0.33


def test_an_engine_has_room_for_eight_adapters_on_the_experts():
    """Each of 40 layers has 256 experts, with factors for 2,048 to 1,024 and for 512 to 2,048. TP 4 divides some."""
    small, large = (served("35B-A3B", 8, f"rollout.tp=4 lora.rank={rank}")[1].gpu["weights"] for rank in (8, 16))
    assert large - small == pytest.approx(8 * 2 * 8 * 40 * 256 * (3072 + 2560) * 5 / 8, rel=0.05)


def test_a_long_queue_does_not_hold_up_a_short_one():
    async def served():
        fair, order = Fair(1), []

        async def use(name):
            async with fair.place(name[0]):
                order.append(name)
                await asyncio.sleep(0)

        tasks = {name: asyncio.ensure_future(use(name)) for name in ("a1", "a2", "a3", "a4", "b1", "c1", "b2")}
        await asyncio.sleep(0)
        tasks.pop("c1").cancel()
        await asyncio.gather(*tasks.values())
        return order

    assert asyncio.run(served()) == ["a1", "b1", "a2", "b2", "a3", "a4"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", "dp=2"),
        ("qwen3-next", "pp=2"),
        ("lfm2", "cp=2"),
        ("gpt-oss", ""),
        ("gemma-moe", ""),
        ("nemotron-latent", ""),
        ("deepseek", ""),
        ("granite-moe", ""),
    ],
)
def test_the_engine_follows_a_trained_adapter(toys, tmp_path, model, layout):
    tokens = list(range(40, 80))
    probe = [datum(tokens[:-1], target_tokens=tokens[1:], weights=np.ones(39))]
    with Server(toys(model), tmp_path, f"{layout} lora.rank=8").running() as server:
        client = server.client().create_lora_training_client(server.model, 4).result()
        before = logprobs_of(client.forward(probe, "cross_entropy").result())
        for _ in range(3):
            client.forward_backward(text_batch(), "cross_entropy")
            client.optim_step(tinker.AdamParams(learning_rate=3e-3))
        after = logprobs_of(client.forward(probe, "cross_entropy").result())
        sampler = client.save_weights_and_get_sampling_client().result()
        found = sampler.compute_logprobs(tinker.ModelInput.from_ints(tokens)).result()[1:]
    assert np.abs(after - found).mean() < np.abs(after - before).mean() / 5


@pytest.mark.full
def test_sigterm_ends_a_server_that_is_inside_a_request(toys, tmp_path):
    body, statuses = json.dumps({"tags": [[]] * 10**6, "sdk_version": "1"}).encode(), []

    def keep_busy(address):
        request = Request(f"{address}/api/v1/create_session", body, {"X-API-Key": KEY})
        with suppress(URLError, ConnectionError, HTTPException):
            while True:
                with pytest.raises(HTTPError) as refused:
                    urlopen(request)
                statuses.append(refused.value.code)

    with ThreadPoolExecutor(4) as threads, Server(toys("llama"), tmp_path, "lora.rank=8").running() as server:
        for _ in range(4):
            threads.submit(keep_busy, server.address)
        server.command.until(lambda: len(statuses) > 2)
        server.command.process.terminate()
        assert server.command.process.wait(60) == 143
    assert statuses[:3] == [400] * 3
