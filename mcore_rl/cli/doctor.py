"""What is installed, what will run, and the known traps that apply."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

OPTIONAL = ("transformer-engine", "mbridge", "wandb", "datasets")
PATCHES = {
    "megatron_cpu": "Megatron over gloo; only without a GPU",
    "vllm_cpu": "vLLM's CPU operators in torch; only without a GPU",
    "gate_slicing": "where Megatron lacks the slice",
    "packed_batches": "where attention cannot take a pack",
    "weight_gradients": "where Apex is missing",
    "flash_qla_lengths": "where FlashQLA runs",
    "flash_attention_4": "on Hopper, for heads of 256",
    "transformers_kernels": "in `verify`",
    "alarms_in_threads": "around users' functions",
    "whole_turn_parsing": "where turns have tool calls",
}


def run() -> int:
    import torch

    from mcore_rl.bridges.families import read_architecture
    from mcore_rl.distributed.devices import gpu_count
    from mcore_rl.errors import UserError
    from mcore_rl.inference.sglang import installation as sglang
    from mcore_rl.kernels.choice import describe_kernels
    from mcore_rl.patches import packed_batches
    from mcore_rl.toy.model import toy_config

    needed = [Requirement(line) for line in metadata.requires("mcore-rl") or () if "extra ==" not in line]
    pinned = {need.name: need for need in needed if need.specifier or need.name == "triton"}
    versions = {name: _version(name) for name in ("mcore-rl", *pinned, *OPTIONAL)} | {"sglang": sglang.version()}
    print(
        f"Python {platform.python_version()}", *(f"{name} {found or '-'}" for name, found in versions.items()), sep="\n"
    )
    try:
        gpus = [torch.cuda.get_device_properties(index) for index in range(gpu_count())]
    except UserError as error:
        print(f"\nTrap: {error}")
        return 1
    print("\n" + ("\n".join(f"GPU: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus) or "No GPU."))

    device, problems = torch.device("cuda" if gpus else "cpu"), list(traps(versions, os.environ))
    model = read_architecture(toy_config(moe=True, linear_key_head_dim=128, linear_value_head_dim=128))
    try:
        print(describe_kernels(model, device, torch.bfloat16, packed_batches.apply("packed", device)))
    except UserError as error:
        problems.append(str(error))
    print("\nPatches:")
    for name, active in _active_patches(device).items():
        print(f"  {name}: {'active' if active else 'idle'} ({PATCHES[name]})")

    for name, need in pinned.items():
        if (found := versions[name]) is None or not need.specifier.contains(found, prereleases=True):
            problems.append(f"{name} is {found or 'missing'}, but this release needs {need}. Install that.")
    if versions["transformer-engine"] and gpus and _fails("import transformer_engine.pytorch"):
        problems.append("Transformer Engine does not load, which also breaks Megatron and peft. Rebuild or remove it.")
    if sglang.environment().exists():
        problems += sglang.problems()
    print("", *(f"Trap: {problem}" for problem in problems or ()), sep="\n")
    print(f"{len(problems)} of the known traps apply." if problems else "None of the known traps applies.")
    return int(bool(problems))


def traps(versions: Mapping[str, str | None], environment: Mapping[str, str]) -> Iterator[str]:
    def reaches(name: str, version: str) -> bool:
        return Version(versions.get(name) or "0") >= Version(version)

    if reaches("flash-linear-attention", "0.6"):
        yield "flash-linear-attention 0.6 moved modules that Megatron imports. Install 0.5.2."
    if reaches("vllm", "0.26"):
        yield "vLLM 0.26 conflicts with flash-qla, and later releases need a newer torch. Install 0.25.1."
    if reaches("transformer-engine", "2.13"):
        yield "Transformer Engine 2.13 and later need a newer cuBLAS than this torch ships. Install 2.12.0."
    if environment.get("FLA_FLASH_QLA") == "0":
        yield "FLA_FLASH_QLA=0 turns off the fastest kernel for the delta rule. Unset it."
    if environment.get("VLLM_USE_FLASHINFER_SAMPLER") == "1":
        yield "VLLM_USE_FLASHINFER_SAMPLER=1 makes vLLM compile with nvcc at run time. Unset it."
    if any("expandable_segments:True" in environment.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_")):
        yield "expandable_segments breaks vLLM's sleep mode and, in containers, CUDA IPC. Unset it for RL."


def _active_patches(device: Any) -> dict[str, bool]:
    from importlib.util import find_spec

    import torch

    from mcore_rl.kernels.choice import flash_qla_applies
    from mcore_rl.patches import gate_slicing, packed_batches

    on_cpu = str(device) == "cpu"
    return {
        "megatron_cpu": on_cpu,
        "vllm_cpu": on_cpu,
        "gate_slicing": gate_slicing.needed(),
        "packed_batches": bool(packed_batches.obstacle(device)),
        "weight_gradients": not find_spec("fused_weight_gradient_mlp_cuda"),
        "flash_qla_lengths": not on_cpu and flash_qla_applies(128, 128),
        "flash_attention_4": not on_cpu and torch.cuda.get_device_capability() == (9, 0),
        "transformers_kernels": False,
        "alarms_in_threads": False,
        "whole_turn_parsing": False,
    }


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _fails(code: str) -> bool:
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode != 0
