"""Gives each of verl's responses the length that the benchmark has chosen for it. verl's workers import it."""

from typing import Any

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


class Limited(SingleTurnAgentLoop):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        length = int(row["extra_info"]["lengths"][row["session_id"]])
        return await super().run(sampling_params | {"max_tokens": length}, **row)
