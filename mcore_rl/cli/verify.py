import tempfile
from dataclasses import replace
from pathlib import Path

from mcore_rl.bridges.families import read_architecture
from mcore_rl.bridges.formats import convert, open_model
from mcore_rl.bridges.locate import config_folder, read_json
from mcore_rl.bridges.source import HuggingFaceSource
from mcore_rl.distributed.devices import gpu_count, keep_launch_order
from mcore_rl.distributed.launch import run_ranks
from mcore_rl.errors import UserError
from mcore_rl.jobs.verify.compare import LOOSEST_TOLERANCE, Finding, verify_on_rank
from mcore_rl.recipe import load_recipe
from mcore_rl.recipe.layout import resolve_layout, world_size
from mcore_rl.toy import model as toy
from mcore_rl.toy import shrinking

SHOWN = 8


def run(model: str, overrides: list[str], layers: int | None = None, shrink: bool = False) -> int:
    keep_launch_order(load_recipe(None, overrides).parallel)  # before counting GPUs starts CUDA
    # The small budget makes several micro-batches, so that pipelines and accumulation are put to work.
    defaults = [f"model.dtype={'bfloat16' if gpu_count() else 'float32'}", "train.tokens_per_microbatch=160"]
    recipe = load_recipe(None, [*defaults, *overrides])
    if recipe.train.router_aux_loss:
        raise UserError("transformers defines the router's loss differently. Verify with train.router_aux_loss=0.")
    if recipe.lora.rank or recipe.lora.path or recipe.train.mtp_loss or recipe.has_critic:
        raise UserError("transformers has no adapters, MTP head or critic. Verify without their keys.")
    config = read_json(config_folder(model) / "config.json")
    depth = len(read_architecture(config).mixers)
    layers = min(layers, depth) if layers else None
    if shrink:
        config = shrinking.shrink(config, layers or 8, experts=max(16, recipe.parallel.ep))
        if recipe.model.dtype == "bfloat16":  # where a changed choice would outweigh the errors that we look for
            shrinking.choose_every_expert(config)
    architecture = read_architecture(config)
    parallel = resolve_layout(recipe.parallel, replace(architecture, mixers=architecture.mixers[:layers]))

    with tempfile.TemporaryDirectory(prefix="mcore-rl-") as scratch:
        folder = Path(scratch, "model")
        if shrink:
            toy.write_random_model(folder, config, noisy=True, smooth=recipe.model.dtype == "bfloat16")
            toy.write_processor(folder, config)
        elif isinstance(source := open_model(model), HuggingFaceSource):
            folder = source.folder
        else:
            convert(source, folder)
        recipe = replace(recipe, parallel=parallel, model=replace(recipe.model, path=str(folder)))
        findings = run_ranks(world_size(parallel), verify_on_rank, recipe, layers)
    layout = " ".join(f"{name}={getattr(parallel, name)}" for name in ("tp", "pp", "vpp", "cp", "ep", "etp", "dp"))
    return report(
        findings, f"{'FP8' if recipe.model.fp8 else recipe.model.dtype}, {layout}{' fsdp' if parallel.fsdp else ''}"
    )


def report(findings: list[Finding], setting: str) -> int:
    print(f"{'error':>9} {'allowed':>9}  worst of the log-probabilities and {len(findings) - 1} gradients")
    for finding in findings[:SHOWN]:
        print(f"{finding.error:9.1e} {finding.tolerance:9.1e}  {finding.name}")
    if wrong := sum(finding.excess > 1 for finding in findings):
        print(f"MISMATCH in {wrong} of {len(findings)} ({setting})")
        return 1
    if loose := [finding.name for finding in findings if finding.tolerance > LOOSEST_TOLERANCE]:
        print(
            f"INCONCLUSIVE for {len(loose)} of {len(findings)}, such as {loose[0]} ({setting}): transformers' own "
            "rounding error is large enough to hide a fault. Use model.dtype=float32, or fewer --layers."
        )
        return 3
    print(f"OK: equal to transformers ({setting})")
    return 0
