"""A reward that costs nothing and differs between responses, so that every one of them is trained on."""


def reward(solution_str: str, **_: object) -> float:
    return sum(solution_str.encode()) % 101 / 100
