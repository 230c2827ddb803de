"""What makes two runs the same run: every key that can change a result, and the contents of the user's files."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcore_rl.recipe.schema import KEYS, Recipe
from mcore_rl.recipe.secrets import is_incomplete, recorded

_OPERATIONAL = {
    "model": "backend trust_remote_code",
    "data": "val val_rows layout fetch_images cache_dir workers",
    "train": "steps epochs tokens_per_microbatch share_prefixes shortest_prefix recompute optimizer_on_host save_every "
    "save_minutes keep_checkpoints export_every val_every max_minutes hang_minutes max_skipped_steps "
    "patience profile_step",
    "rollout": "endpoint_host max_request_mib tool_timeout episode_timeout on_error retries max_episodes images "
    "test_timeout sandbox_paths colocate workers engine "
    "engines tp pp expert_parallel gpu_memory sleep offload max_sequences cuda_graphs decode_steps state_dtype "
    "prefix_cache draft_tokens engine_args transport merge_lora bucket_mib max_logprob_diff max_restarts",
    "reward": "timeout on_error concurrency processes",
}
OPERATIONAL = {f"{section}.{name}" for section, names in _OPERATIONAL.items() for name in names.split()} | {
    key for key in KEYS if key.partition(".")[0] in ("output", "parallel", "validation", "ray", "logging")
}
"""They say where, how fast and how long a run goes, and what it records. Any other key is part of its identity."""
BY_CONTENT = {key for key in KEYS if key.startswith(("data.", "lora."))} - OPERATIONAL - {"data.curriculum"}
BY_CONTENT |= {"model.path"}
"""These are judged by what they lead to, so that files can move: the weights, the tokens and the adapters."""
_NAMES_CODE = ["reward.function", "reward.by_source", "algorithm.advantage", "algorithm.loss"]
_NAMES_CODE += ["rollout.environment", "rollout.tools", "rollout.agent", "rollout.by_source"]
_FILE = re.compile(r"(?:verifiers:)?(.+?\.(?:py|ya?ml|json))(?=$|[:(])")
_CONNECTION = re.compile(r"(?i)(?:.*_)?(?:url|host|port|timeout|retries)")


def by_key(sections: dict[str, Any]) -> dict[str, Any]:
    """Takes a recorded recipe."""
    nested = {name: own for name, own in sections.items() if isinstance(own, dict)}
    return {f"{name}.{key}": value for name, own in nested.items() for key, value in own.items()}


def identity_of(recipe: Recipe) -> dict[str, Any]:
    """It has references in place of secrets."""
    return {key: value for key, value in by_key(recorded(recipe)).items() if key not in OPERATIONAL} | code_of(recipe)


def code_of(recipe: Recipe) -> dict[str, str]:
    """Returns a hash for each file of the user's code, and for the adapter that a run starts from."""
    files = [(key, found[1]) for key in _NAMES_CODE for text in _texts(recipe.get(key)) if (found := _FILE.match(text))]
    if recipe.lora.path:
        files += [("lora.path", str(file)) for file in sorted(Path(recipe.lora.path).glob("adapter_*.safetensors"))]
    hashes = {}
    for key, path in ((key, Path(name).expanduser()) for key, name in files):
        if path.is_file():
            with path.open("rb") as file:
                hashes[f"{path.name} of {key}"] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Names what differs. An earlier release has recorded fewer entries, and the others are not judged."""
    common = (key for key in after if key in before and key not in OPERATIONAL)
    return [key for key in common if not _is_same(key, before[key], after[key])]


def _is_same(key: str, before: Any, after: Any) -> bool:
    if key == "reward.kwargs":  # where a judge is, and the key that opens it, change no score
        names = (name for name in before.keys() | after.keys() if not _CONNECTION.fullmatch(name))
        return all(_is_same("", before.get(name), after.get(name)) for name in names)
    if key in _NAMES_CODE:
        return _without_folders(before) == _without_folders(after)
    is_address = all(isinstance(one, str) and re.match(r"https?://", one) for one in (before, after))
    return before == after or is_address or is_incomplete(before) != is_incomplete(after)


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_folders(name): _without_folders(own) for name, own in value.items()}
    return _FILE.sub(lambda found: Path(found[1]).name, value, 1) if isinstance(value, str) else value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, own in value.items():
            yield from (name, *_texts(own))
    elif isinstance(value, str):
        yield value
