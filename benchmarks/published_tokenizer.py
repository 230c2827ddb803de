"""Qwen3.5's tokenizer, rebuilt from its published merges and settings, for models with random weights."""

import json
import shutil
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers


def write_qwen3_5_tokenizer(files: Path, folder: Path) -> None:
    """`files` has merges.txt and tokenizer_config.json. The few ids that no merge makes get tokens that never occur."""
    settings = json.loads((files / "tokenizer_config.json").read_text("utf-8"))
    lines = (files / "merges.txt").read_text("utf-8").split("\n")
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    pieces = list(dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]))
    added = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    pieces += [f"<unused{number}>" for number in range(len(pieces), min(added))]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    split = pre_tokenizers.Split(Regex(settings["pretokenize_regex"]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.add_tokens([AddedToken(**added[number]) for number in sorted(added)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(files / "tokenizer_config.json", folder / "tokenizer_config.json")
