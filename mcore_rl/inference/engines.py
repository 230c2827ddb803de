"""The engines among which `rollout.engine` chooses."""

from mcore_rl.errors import UserError
from mcore_rl.inference.engine import Engine, EngineSpec
from mcore_rl.inference.sglang.engine import SglangEngine
from mcore_rl.inference.vllm.engine import VllmEngine

ENGINES: dict[str, type[Engine]] = {"vllm": VllmEngine, "sglang": SglangEngine}


def require_startable(spec: EngineSpec) -> None:
    """Other nodes are taken to have what this one has."""
    engine = ENGINES[spec.config.engine]
    engine.check_spec(spec)
    if problems := " ".join(engine.installation_problems()):
        raise UserError(problems)
