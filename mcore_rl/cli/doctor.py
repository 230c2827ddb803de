"""What is installed, what will run, and the known traps that apply."""

import os
import platform
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from mcore_rl.utils.text import printable

RESULTS = {True: "passed", False: "**FAILED**", None: "skipped"}
OPTIONAL = ("transformer-engine", "mbridge", "wandb", "datasets")
PATCHES = {
    "visible_waits": "shows the watchdog for hangs which ranks wait",
    "megatron_cpu": "Megatron over gloo; only without a GPU",
    "vllm_cpu": "vLLM's CPU operators in torch; only without a GPU",
    "packed_batches": "where attention cannot take a pack",
    "weight_gradients": "where Apex is missing",
    "adapted_heads": "where vLLM applies adapters",
    "flashinfer_jit": "unless FlashInfer's compiled kernels are installed",
    "te_cudnn": "where Transformer Engine is installed",
    "transformers_kernels": "in `verify`",
    "alarms_in_threads": "around users' functions",
}


def run(test: bool = False) -> int:
    import torch

    from mcore_rl.bridges.families import read_architecture
    from mcore_rl.distributed.devices import gpu_count
    from mcore_rl.errors import UserError
    from mcore_rl.inference.sglang import installation as sglang
    from mcore_rl.kernels.choice import describe_kernels
    from mcore_rl.patches import packed_batches
    from mcore_rl.toy.model import gpu_toy_config

    needed = [Requirement(line) for line in metadata.requires("mcore-rl") or () if "extra ==" not in line]
    pinned = {need.name: need for need in needed if need.specifier}
    versions = {name: _version(name) for name in ("mcore-rl", *pinned, *OPTIONAL)} | {"sglang": sglang.version()}
    installed = [f"Python {platform.python_version()}", *(f"{name} {found or '-'}" for name, found in versions.items())]
    if not test:
        print(*installed, sep="\n")
    try:
        gpus = [torch.cuda.get_device_properties(index) for index in range(gpu_count())]
    except UserError as error:
        print(f"\nTrap: {error}")
        return 1
    cards = [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus]
    device, problems = torch.device("cuda" if gpus else "cpu"), list(traps(os.environ))
    model = read_architecture(gpu_toy_config(moe=True))
    kernels = describe_kernels(model, device, torch.bfloat16, packed_batches.apply("packed", device))
    for name, need in pinned.items():
        if (found := versions[name]) is None or not need.specifier.contains(found, prereleases=True):
            problems.append(f"{name} is {found or 'missing'}, but this release needs {need}. Install that.")
    if versions["transformer-engine"] and gpus and _fails("import transformer_engine.pytorch"):
        problems.append("Transformer Engine does not load, which also breaks Megatron and peft. Rebuild or remove it.")
    if sglang.environment().exists():
        problems += sglang.problems()
    if test:
        return _test(installed, cards, kernels, problems)
    print("", *([f"GPU: {card}" for card in cards] or ["No GPU."]), kernels, "\nPatches:", sep="\n")
    for name, active in _active_patches(device).items():
        print(f"  {name}: {'active' if active else 'idle'} ({PATCHES[name]})")
    print("", *(f"Trap: {problem}" for problem in problems or ()), sep="\n")
    print(f"{len(problems)} of the known traps apply." if problems else "None of the known traps applies.")
    return int(bool(problems))


def _test(installed: list[str], cards: list[str], kernels: str, problems: list[str]) -> int:
    """Prints one table, in Markdown, for a bug report."""
    from mcore_rl.jobs.verify.self_test import run_checks

    began = time.monotonic()
    rows = [*(("known trap", False, problem) for problem in problems), *run_checks()]
    gpus = "; ".join(f"{count} x {card}" for card, count in Counter(cards).items()) or "none"
    if len(cards) == 1:
        gpus += ", shared by two ranks over NCCL"
    machine = [("installed", "", ", ".join(installed)), ("GPUs", "", gpus), ("kernels", "", kernels)]
    results = [(check, RESULTS[passed], measured) for check, passed, measured in rows]
    for cells in [("Check", "Result", "Measured"), ("---",) * 3, *machine, *results]:
        print("|", " | ".join(printable(cell).replace("|", "\\|") for cell in cells), "|")
    passed, failed = (sum(row[1] is outcome for row in rows) for outcome in (True, False))
    print(f"\n{passed} passed and {failed} failed, in {time.monotonic() - began:.0f} s.")
    return int(bool(failed))


def traps(environment: Mapping[str, str]) -> Iterator[str]:
    if environment.get("FLA_FLASH_QLA") == "0":
        yield "FLA_FLASH_QLA=0 turns off the fastest kernel for the delta rule. Unset it."
    if environment.get("VLLM_USE_FLASHINFER_SAMPLER") == "1":
        yield "VLLM_USE_FLASHINFER_SAMPLER=1 makes vLLM compile with nvcc at run time. Unset it."
    if any("expandable_segments:True" in environment.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_")):
        yield "expandable_segments breaks vLLM's sleep mode and, in containers, CUDA IPC. Unset it for RL."


def _active_patches(device: Any) -> dict[str, bool]:
    from importlib.util import find_spec

    from mcore_rl.patches import flashinfer_jit, packed_batches, te_cudnn

    on_cpu = str(device) == "cpu"
    return {
        "megatron_cpu": on_cpu,
        "vllm_cpu": on_cpu,
        "packed_batches": bool(packed_batches.obstacle(device)),
        "weight_gradients": not find_spec("fused_weight_gradient_mlp_cuda"),
        "flashinfer_jit": flashinfer_jit.needed(),
        "te_cudnn": te_cudnn.needed(),
        "transformers_kernels": False,
        "alarms_in_threads": False,
        "adapted_heads": False,
        "visible_waits": True,
    }


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _fails(code: str) -> bool:
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode != 0
