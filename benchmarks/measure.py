"""One contender on one shape, in a process of its own. It prints its results as a line of JSON."""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.turns import Turn

BEGAN = time.perf_counter()
CONTENDERS = {
    "ours": "ours.Ours",
    "megatron": "stock_megatron.Packed",
    "megatron-fp8": "stock_megatron.Fp8",
    "bshd": "stock_megatron.Bshd",
    "liger": "liger.Liger",
    "peft": "liger.Peft",
    "unsloth": "unsloth_lora.Unsloth",
    "megatron-hybrid": "megatron_hybrids.Hybrids",
    "transformers": "transformers_hybrids.Hybrids",
    "transformers-plain": "transformers_hybrids.Plain",
}


def measure(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    if options.contender == "unsloth":  # it has to precede transformers
        import_module("benchmarks.unsloth_lora")
    from benchmarks.one_rank import pretend_ranks
    from benchmarks.timing import GPU, compiled_kernels, held_gib, pcie_seconds, peak_gib, profile, seconds
    from benchmarks.workload import LENGTHS, config_of, fresh_lengths, samples_of
    from mcore_rl.bridges.families import read_architecture
    from mcore_rl.model.flops import training_flops
    from mcore_rl.patches import parallel_autotuning

    turn = Turn()
    if options.contender != "ours":  # Megatron's own GDN imports these by the names that they had in fla 0.5
        for old, new in {"convolution": "causal_conv1d", "l2norm": "norm.l2norm"}.items():
            sys.modules[f"fla.modules.{old}"] = import_module(f"fla.modules.{new}")
    parallel_autotuning.apply()
    if options.tp > 1:
        pretend_ranks(options.tp)
    config = config_of(options.shape) | json.loads(options.config)
    module, name = CONTENDERS[options.contender].split(".")
    contender = getattr(import_module(f"benchmarks.{module}"), name)(folder, config, options)
    lengths = LENGTHS if GPU else [length // 64 + 2 for length in LENGTHS]
    lengths = [options.length] * options.samples if options.length else lengths
    make = partial(samples_of, vocab_size=config["vocab_size"])
    work = partial(contender.forward_backward, make(lengths))

    results = {"loss": work(), "first_pass_s": time.perf_counter() - BEGAN}
    turn.wait()
    held = held_gib()
    passes = [seconds(work) for _ in range(options.repeats)]
    results |= {
        "tokens_per_s": sum(lengths) / median(passes),
        "spread": (max(passes) - min(passes)) / median(passes),
        "tflops": training_flops(read_architecture(config), lengths) / options.tp / median(passes) / 1e12,
        "activations_gib": peak_gib() - held,
    }
    if not options.no_step:  # a peer's optimizer is made only now, as its state may leave no room for a pass
        step = contender.make_optimizer()
        results["step_s"] = min(seconds(step), seconds(step))
        results["with_optimizer"] = sum(lengths) / (median(passes) + results["step_s"])
        if GPU and "train.optimizer_on_host=true" in options.overrides:
            state = contender.trainer.optimizer.state().values()
            results["pcie_limit_s"] = pcie_seconds(sum(tensor.nbytes for tensor in state))
    results["peak_gib"] = peak_gib()
    if options.variations:
        half = partial(contender.forward_backward, make(lengths, supervised=0.5))
        results["half_supervised"] = sum(lengths) / median(seconds(half) for _ in range(options.repeats))
        draws = [fresh_lengths(seed) if GPU else lengths for seed in range(options.variations)]
        before = compiled_kernels()
        times = [seconds(partial(contender.forward_backward, make(own))) for own in draws]
        results |= {"fresh_lengths": sum(map(sum, draws)) / sum(times), "slowest_fresh_s": max(times)}
        results["compiled_after_warm_up"] = compiled_kernels() - before
    if options.profile:
        print("\n".join(profile(work)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("shape")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pack", type=int, default=16384, help="tokens in a micro-batch")
    parser.add_argument("--length", type=int, help="samples of this length, in place of the chats")
    parser.add_argument("--samples", type=int, default=1, help="how many of those")
    parser.add_argument(
        "--variations", type=int, default=0, metavar="N", help="also half supervised, and N new batches"
    )
    parser.add_argument("--tp", type=int, default=1, help="time one rank of so many, without communication")
    parser.add_argument("--recomputed", type=int, default=32, metavar="LAYERS", help="for peft")
    parser.add_argument("--no-step", action="store_true", help="leave the optimizer out")
    parser.add_argument("--config", default="{}", metavar="JSON", help="changes to the shape")
    parser.add_argument("--profile", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        results = {name: round(value, 3) for name, value in measure(parser.parse_args(), Path(folder)).items()}
    from benchmarks.timing import DEVICE

    print(json.dumps(results | {"device": DEVICE}))


if __name__ == "__main__":
    main()
