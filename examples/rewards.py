"""Reward functions: reward.function=examples/rewards.py:digit_share"""


def digit_share(solution_str: str) -> float:
    """It varies even between the responses of an untrained model, so it suits a first run on new hardware."""
    return sum(character.isdigit() for character in solution_str) / max(1, len(solution_str))
