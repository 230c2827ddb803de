"""Loading a model's tokenizer so that it gives the ids of its tokenizer.json."""

import os
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

from mcore_rl.bridges.locate import LFS_REMEDY, is_lfs_pointer
from mcore_rl.data.encoding.qwen4 import is_qwen4
from mcore_rl.errors import UserError
from mcore_rl.utils.text import printable

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tiktoken.model")
_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
KIMI_RULE = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""How Kimi's and Moonlight's tiktoken.model splits text. It is published only in their tokenizer's code."""
PROBE = "It's 12345 cafe\u0301s,  \n\n\tก่อนที่ हिन्दी 日本語 camelCase ﬁn?!\r\n"
"""Split rules and normalisers differ in how they treat these."""


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    if (is_own_code := is_qwen4(folder)) and not (folder / "tokenizer.json").is_file():
        raise UserError(
            f"{folder} has no tokenizer.json. Copy that one file from Qwen3.5, whose vocabulary is Qwen4's."
        )
    # Given only a config, transformers builds a tokenizer with an empty vocabulary and says nothing.
    if not (files := [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]):
        raise UserError(f"{folder} has no tokenizer. Copy the model's tokenizer.json and tokenizer_config.json there.")
    if is_lfs_pointer(files[0]):
        raise UserError(f"{files[0]} {LFS_REMEDY}")
    from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")  # or tiktoken keeps a local file by its path, changed or not
    kind: Any = PreTrainedTokenizerFast if is_own_code or (folder / "tiktoken.model").is_file() else AutoTokenizer
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    try:
        tokenizer = kind.from_pretrained(folder, **options)
        if type(tokenizer).__name__ == "Qwen3_5Tokenizer":  # it reads no vocab.json, so take the class in the settings
            tokenizer = kind.from_pretrained(folder, config=PreTrainedConfig(), **options)
    except Exception as error:  # tokenizers raises plain Exception
        cause = printable(" ".join(str(error).split()))
        hint = " To allow that, set model.trust_remote_code=true." if "trust_remote_code" in cause else ""
        raise UserError(f"Cannot load the tokenizer in {folder}: {cause}{hint}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"The tokenizer in {folder} cannot say where tokens lie in a text. It needs a tokenizer.json.")
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 2:
        raise UserError(f"transformers finds no vocabulary in {files[0]}. Copy the model's tokenizer.json there.")
    return tokenizer


def restore_published(tokenizer: Any, folder: Path) -> bool:
    """Puts back the rules that the model was published with, and returns whether that changed how text is split.

    transformers takes only the vocabulary from tokenizer.json, and the rest from the class that tokenizer_config.json
    names. For Qwen3.5 that is Qwen2's, whose rule cuts Thai and Hindi at every combining mark.
    """
    backend = tokenizer.backend_tokenizer
    before = _pieces(backend)
    if (folder / "tokenizer.json").is_file():
        published = Tokenizer.from_file(str(folder / "tokenizer.json"))
        for part in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(backend, part, getattr(published, part))
    elif rule := KIMI_RULE if (folder / "tiktoken.model").is_file() else tokenizer.init_kwargs.get("pretokenize_regex"):
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(rule), "isolated"), to_bytes])
    return _pieces(backend) != before


def _pieces(backend: Tokenizer) -> list[str]:
    text = backend.normalizer.normalize_str(PROBE) if backend.normalizer else PROBE
    return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
