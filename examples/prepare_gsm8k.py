"""GSM8K as RL prompts that ask for the form which the gsm8k reward reads.

    python examples/prepare_gsm8k.py data/gsm8k [--source FOLDER]

The source has train.jsonl and test.jsonl, as github.com/openai/grade-school-math does. Without one, they come from the
Hugging Face hub's openai/gsm8k. GSM8K is by Cobbe et al. (2021), under the MIT licence.
"""

import argparse
import json
from pathlib import Path

import pyarrow.parquet
from huggingface_hub import hf_hub_download

REQUEST = 'Reason step by step, and end with "#### " and the number.'


def rows(source: Path | None, split: str) -> list[dict[str, str]]:
    if source:
        with (source / f"{split}.jsonl").open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]
    file = hf_hub_download("openai/gsm8k", f"main/{split}-00000-of-00001.parquet", repo_type="dataset")
    return pyarrow.parquet.read_table(file).to_pylist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", type=Path)
    options = parser.parse_args()
    if options.source and options.source.resolve() == options.folder.resolve():
        parser.error("the folder would replace its own source")
    try:
        splits = {split: rows(options.source, split) for split in ("train", "test")}
    except OSError as error:
        parser.error(f"cannot read GSM8K: {error}\nGive --source a folder with train.jsonl and test.jsonl.")
    options.folder.mkdir(parents=True, exist_ok=True)
    for split, problems in splits.items():
        prompts = [
            {"prompt": f"{row['question']}\n{REQUEST}", "answer": row["answer"], "data_source": "gsm8k"}
            for row in problems
        ]
        (options.folder / f"{split}.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
