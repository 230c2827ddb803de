"""The `plan` command: nodes, phases, host memory, headroom and proposals."""

import re
from itertools import product
from pathlib import Path

import pytest

from mcore_rl.cli import main
from mcore_rl.errors import UserError
from mcore_rl.jobs.dry_run import ConfigSource, DryRun
from mcore_rl.planning.memory import GIB
from mcore_rl.planning.nodes import Cluster, nodes_spanned
from mcore_rl.recipe import ParallelConfig, Recipe, load_recipe
from tests.planning.helpers import plan, write_config
from tests.support import models
from tests.support.models import shared

EXAMPLES = Path(__file__).parents[2] / "examples"


BY_HAND = "train.recompute=none train.tokens_per_microbatch=16384 train.optimizer_on_host=false"


def row(text, name):
    """Returns the metrics of the first row of that name."""
    return [float(size) for size in re.search(rf"(?m)^{name} +([\d. ]+)$", text)[1].split()]


def published(name, folder):
    (folder / "config.json").write_bytes(shared(f"models/{name}/config.json").read_bytes())
    return folder


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(path, marks=[pytest.mark.full] * bool(re.search("397b|deepseek", path.stem)))
        for path in sorted(EXAMPLES.glob("*.yaml"))
    ],
    ids=lambda path: path.stem,
)
def test_every_example_fits_the_nodes_that_it_names(recipe, capsys):
    options, model = (
        re.search(pattern, recipe.read_text())[1] for pattern in (r"(--gpus .*)", r"path: [\w-]+/([\w.-]+)")
    )
    teacher = [f"teacher.path={models.published('Qwen3.5-9B')}"] * (recipe.stem == "distil")
    assert main(["plan", str(recipe), f"model.path={models.published(model)}", *teacher, *options.split()]) == 0
    text = capsys.readouterr().out
    assert text.startswith("RL" if "grpo" in recipe.stem or teacher else "DPO" if recipe.stem == "dpo" else "SFT")
    assert max(row(text, "fullest rank")) <= 72
    assert not re.search(r"[TE]P spans", text.partition("GiB")[0])


def test_groups_lie_where_megatron_puts_them():
    from megatron.core.parallel_state import RankGenerator

    seen = set()
    for tp, cp, dp, ep, etp, node in product((1, 2, 3, 16), (1, 2), (1, 6), (1, 3, 4, 16), (1, 2), (4, 6, 8)):
        if (stage := tp * cp * dp) % (ep * etp) == 0:
            dense = RankGenerator(tp=tp, ep=1, dp=dp, pp=3, cp=cp, order="tp-cp-ep-dp-pp")
            experts = RankGenerator(tp=etp, ep=ep, dp=stage // (ep * etp), pp=3, cp=1, order="tp-cp-ep-dp-pp")
            groups = {"TP": (dense, "tp"), "CP": (dense, "cp"), "EP": (experts, "ep"), "expert TP": (experts, "tp")}
            expected = {
                name: max(len({rank // node for rank in group}) for group in ranks.get_ranks(kind))
                for name, (ranks, kind) in groups.items()
            }
            recipe = Recipe(parallel=ParallelConfig(tp, 3, cp, ep, dp, etp))
            arrangement = Cluster(3 * stage, 80 * GIB, node).arrange(recipe, rl=False)
            assert nodes_spanned(recipe, arrangement) == expected | {"vLLM's TP": 0}
            seen |= set(expected.values())
    assert seen >= {1, 2, 4}


@pytest.mark.parametrize("node", [4, 8])
def test_proposals_keep_tp_and_ep_inside_a_node(tmp_path, capsys, node):
    settings = f"parallel.ep=16 --gpus 16 --gpus-per-node {node}"
    _, text, proposals = plan(published("Qwen3.5-35B-A3B", tmp_path), settings, capsys)
    assert f"EP spans {16 // node} nodes" in text and len(proposals) == 5
    assert all(int(size) <= node for size in re.findall(r"parallel\.[te]p=(\d+)", " ".join(proposals)))


def test_a_recipe_that_would_fill_the_gpu_does_not_fit_and_its_proposals_do(tmp_path, capsys):
    folder = write_config(tmp_path, "2B")
    status, text, _ = plan(folder, "--gpus 1", capsys)
    assert (status, row(text, "fullest rank")[0]) == (0, 66.0)
    status, text, proposals = plan(folder, f"--gpus 1 --gpu-memory 70 {BY_HAND}", capsys)
    assert status == 1 and "has 70.0, or 63.0 with 10% headroom" in text
    assert proposals and max(proposals.values()) <= 63


@pytest.mark.parametrize(
    ("model", "settings", "chosen"),
    [
        ("4B", "--gpus 1", "train.optimizer_on_host=true"),
        ("9B", "--gpus 1 lora.rank=16", "rollout.gpu_memory="),
        ("4B", "--gpus 1 train.tokens_per_microbatch=32768", "train.recompute=auto"),
        ("27B", "--gpus 8", "rollout.tp="),
    ],
)
def test_a_recipe_without_memory_keys_fits_where_it_can(tmp_path, capsys, model, settings, chosen):
    status, text, _ = plan(published(f"Qwen3.5-{model}", tmp_path), f"reward.function=gsm8k {settings}", capsys)
    assert status == 0 and chosen in (first := text.splitlines()[0])
    assert not any(word.partition("=")[0] in first for word in settings.split() if "=" in word)


@pytest.mark.parametrize(
    ("model", "settings", "said"),
    [
        ("Qwen3.5-2B", "", "up to 3 tokens, and is trained."),
        ("Qwen3.5-2B", "lora.rank=8", "up to 3 tokens."),
        ("Qwen3.5-2B", "train.mtp_loss=0", "up to 3 tokens."),
        ("Qwen3.5-2B", "rollout.draft_tokens=2", "up to 2 tokens."),
        ("Qwen3.5-2B", "rollout.draft_tokens=0", None),
        ("Qwen3.5-2B", "rollout.engine=sglang", None),
        ("Qwen3-0.6B", "", None),
    ],
)
def test_a_model_with_a_head_drafts_unless_a_key_says_otherwise(tmp_path, capsys, model, settings, said):
    status, text, _ = plan(published(model, tmp_path), f"reward.function=gsm8k {settings} --gpus 1", capsys)
    assert status == 0 and re.findall("The MTP head drafts (.*)", text) == [said] * bool(said)


def test_an_error_that_no_layout_mends_is_all_that_is_said(tmp_path, capsys):
    folder = write_config(tmp_path, "2B")
    status, text, _ = plan(folder, "train.freeze_router=true --gpus 8", capsys)
    assert (status, text.count("\n")) == (2, 1) and "no router" in text
    assert plan(folder, "rollout.draft_tokens=8 --gpus 8", capsys)[1].count("The prefix cache is off") == 1


def test_an_impossible_layout_gets_proposals_that_undo_all_of_it(tmp_path, capsys):
    folder, settings = write_config(tmp_path, "2B"), "parallel.vpp=2 parallel.layers_per_stage=[1,2] --gpus 2"
    status, _, proposals = plan(folder, settings, capsys)
    assert status == 2 and proposals
    for words, size in proposals.items():
        status, text, _ = plan(folder, f"{settings} {words}", capsys)
        assert (status, max(row(text, "fullest rank"))) == (0, size)


def test_host_memory_is_summed_over_a_nodes_ranks(tmp_path, capsys):
    """The 27B has 26.9 billion weights, with 12 bytes of state each."""
    folder, settings = published("Qwen3.5-27B", tmp_path), "parallel.tp=8 train.recompute=full --gpus 8"
    settings += " train.optimizer_on_host=true"
    status, text, _ = plan(folder, settings, capsys)
    assert status == 0 and row(text.partition("Host")[2], "optimizer") == [pytest.approx(300.6, abs=0.5)]
    status, text, proposals = plan(folder, f"{settings} --host-memory 256", capsys)
    assert status == 1 and "of host memory" in text
    assert proposals and all("optimizer_on_host=false" in words for words in proposals)
    assert plan(folder, f"{settings} --host-memory 256 --gpus-per-node 4", capsys)[0] == 0


def test_a_sync_needs_room_beside_an_awake_engine(tmp_path, capsys):
    folder, settings = write_config(tmp_path, "2B"), "rollout.n=4 train.recompute=full --gpus 1"
    status, text, _ = plan(folder, f"{settings} rollout.gpu_memory=0.8", capsys)
    assert status == 0 and row(text, "optimizer")[1:] == [0, 0]  # it is offloaded
    assert row(text, "vLLM") == [2, 64, 64] and "optimizer" in text.partition("Host")[2]
    for change in ("rollout.bucket_mib=4096", "rollout.offload=false"):
        status, text, _ = plan(folder, f"{settings} rollout.gpu_memory=0.8 {change}", capsys)
        assert status == 1 and "during a weight sync" in text and "while training" not in text


def test_an_engine_that_never_sleeps_counts_during_the_step(tmp_path, capsys):
    folder = write_config(tmp_path, "2B")
    assert plan(folder, "rollout.gpu_memory=0.4 --gpus 1", capsys)[0] == 0
    status, text, _ = plan(folder, f"rollout.gpu_memory=0.4 rollout.max_staleness=1 --gpus 1 {BY_HAND}", capsys)
    assert (status, row(text, "vLLM")[0]) == (1, 32)


@pytest.mark.full
def test_397b_does_not_fit_an_engine_of_one_node_and_gets_one_of_several(tmp_path, capsys):
    settings = "parallel.tp=2 parallel.pp=16 parallel.ep=8 train.recompute=full rollout.tp=8 --gpus 256"
    status, text, proposals = plan(published("Qwen3.5-397B-A17B", tmp_path), settings, capsys)
    assert status == 1 and "vLLM's weights take 92" in text
    assert proposals and all("rollout.pp=4" in words for words in proposals)


@pytest.mark.parametrize(
    ("backend", "tp", "message"),
    [("te", 4, r"4120 x 5120.*parallel\.tp to 1 or 2\."), ("native", 8, r"2060 x 5120.*parallel\.tp to 1 or 2 or 4\.")],
)
def test_fp8_is_refused_where_a_ranks_weight_is_not_aligned(backend, tp, message):
    checks = DryRun(ConfigSource(shared("models/Qwen3.5-27B")), Cluster(8, 80 * GIB), rl=False)
    recipe = load_recipe(None, [f"parallel.tp={tp // 2}", "model.fp8=true"])
    recipe.model.backend = backend  # the recipe's own check would ask for Transformer Engine
    checks.layout(recipe)
    recipe.parallel.tp = tp
    with pytest.raises(UserError, match=message):
        checks.layout(recipe)


def test_27b_fits_one_node_without_tp_under_fsdp(capsys):
    arguments = ["plan", str(EXAMPLES / "sft_27b_fsdp.yaml"), f"model.path={models.published('Qwen3.5-27B')}"]
    assert main([*arguments, "--gpus", "8"]) == 0
    text = capsys.readouterr().out
    assert "parallel.tp=1" in text.partition("\n")[0] and re.search(r"recomputes \d+% of", text)
    for name, size in (("weights", 4), ("gradients", 4), ("optimizer", 8)):
        assert row(text, name)[0] == pytest.approx(26.9e9 * size / 8 / GIB, rel=0.01)
    assert main([*arguments, "parallel.fsdp=false", "--gpus", "8"]) == 1


def test_the_fp8_base_is_suggested_where_nothing_else_fits(tmp_path, capsys):
    folder, settings = (
        published("Qwen3.5-35B-A3B", tmp_path),
        "lora.rank=16 data.max_length=32768 --gpus 1 --gpu-memory 79",
    )
    status, text, _ = plan(folder, settings, capsys)
    assert status == 1 and "It fits with lora.base=fp8" in text
    status, smaller, _ = plan(folder, f"lora.base=fp8 {settings}", capsys)
    assert status == 0
    experts = 40 * 256 * 3 * 2048 * 512 / GIB  # all but a twentieth of the layers' weights
    assert row(text, "weights")[0] - row(smaller, "weights")[0] == pytest.approx(experts, rel=0.02)
    assert row(smaller, "dequantised")[0] == pytest.approx(2 * experts / 40, abs=0.15)


def test_short_samples_get_smaller_micro_batches_and_not_context_parallelism(capsys):
    model = models.published("gpt-oss-20b")
    assert main(["plan", str(EXAMPLES / "grpo_gpt_oss.yaml"), f"model.path={model}", "--gpus", "8"]) == 0
    assert "parallel.cp=1 " in capsys.readouterr().out.splitlines()[0]
