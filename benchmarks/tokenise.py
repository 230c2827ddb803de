"""How fast chats are tokenised, beside plain `apply_chat_template`.

    python benchmarks/tokenise.py MODEL_FOLDER [--template FILE] [--chats 50000 500000]

Times are CPU seconds summed over all processes, so they are per core. Ours covers everything: hashing, reading,
checking, masks, and writing the cache. The plain loop parses each line and calls `apply_chat_template`. It keeps
nothing, so its time a chat is taken from the first `--plain-chats` alone.
"""

import argparse
import json
import random
import resource
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from mcore_rl.data.dataset import ChatDataset, load_chats
from mcore_rl.data.renderer import Renderer
from mcore_rl.recipe import DataConfig

TEXT = "the model reads a question and thinks about numbers such as 12 or 305, then writes its answer. Why? It is asked"


def write_chats(path: Path, count: int, words: int) -> None:
    """One or two exchanges a chat, half of them with reasoning, and about `words` words a message."""
    rng, vocabulary = random.Random(0), TEXT.split()

    def text() -> str:
        return " ".join(rng.choices(vocabulary, k=rng.randint(words // 2 + 1, words * 3 // 2)))

    with path.open("w") as file:
        for _ in range(count):
            messages = []
            for _ in range(rng.randint(1, 2)):
                reasoning = {"reasoning_content": text()} if rng.random() < 0.5 else {}
                messages += [{"role": "user", "content": text()}, {"role": "assistant", "content": text(), **reasoning}]
            print(json.dumps({"messages": messages}), file=file)


def plain(path: Path, renderer: Renderer, count: int) -> int:
    with path.open() as file:
        chats = (json.loads(line)["messages"] for line in islice(file, count))
        return sum(len(renderer.tokenizer.apply_chat_template(chat, return_dict=False)) for chat in chats)


def first_tokens(dataset: ChatDataset, count: int) -> int:
    return sum(sum(dataset.lengths(row)) for row in range(count))


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    def cpu_seconds() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    start = cpu_seconds()
    return work(), cpu_seconds() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with a tokenizer")
    parser.add_argument("--template", help="a Jinja file to use in place of the model's")
    parser.add_argument("--chats", type=int, nargs="+", default=[50_000, 500_000])
    parser.add_argument("--plain-chats", type=int, default=50_000, help="the most chats for the plain loop")
    parser.add_argument("--words", type=int, default=8, help="words in a message, on average")
    parser.add_argument("--reasoning", choices=("template", "split"), default="template")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    data = DataConfig(chat_template=args.template, reasoning=args.reasoning, workers=args.workers, max_length=2**20)
    renderer = Renderer.load(args.model, data)
    print("| Chats | Tokens | Ours, CPU s | Ours, ms a chat | Plain, ms a chat | Ratio | Peak memory, MiB |")
    print("|---|---|---|---|---|---|---|")
    for count in args.chats:
        plain_count = min(count, args.plain_chats)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.jsonl")
            write_chats(path, count, args.words)
            dataset, seconds = timed(partial(load_chats, str(path), renderer, replace(data, cache_dir=folder)))
            plain_tokens, plain_seconds = timed(partial(plain, path, renderer, plain_count))
            if args.reasoning == "template" and (tokens := first_tokens(dataset, plain_count)) != plain_tokens:
                raise SystemExit(f"We made {tokens} tokens, but apply_chat_template made {plain_tokens}.")
        peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        our_ms, plain_ms = 1000 * seconds / count, 1000 * plain_seconds / plain_count
        times = f"{seconds:.1f} | {our_ms:.2f} | {plain_ms:.2f} | {our_ms / plain_ms:.2f}"
        print(f"| {count:,} | {dataset.cache.report.tokens:,} | {times} | {peak // 1024:,} |", flush=True)


if __name__ == "__main__":
    main()
