"""What a user would put in files of their own."""

import asyncio
import time

from mcore_rl.rollout.environment import Environment, Step


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str), "acc": solution_str == ground_truth}


def sevens_pay_more(solution_str, ground_truth):
    return {"score": (solution_str == ground_truth) + ("7" in ground_truth), "acc": solution_str == ground_truth}


async def awaited(solution_str):
    await asyncio.sleep(0)
    return len(solution_str)


def batched(solution_strs, ground_truths):
    return [len(solution_strs)] * len(ground_truths)


def picky(solution_str):
    return 1 / len(solution_str)


def slow(solution_str):
    time.sleep(30 if solution_str else 0)
    return 1


def not_a_number():
    return float("nan")


def parity(solution_str):
    return sum(solution_str.encode()) % 2


def last_line(solution_str, ground_truth):
    return solution_str.rpartition("\n")[2] == ground_truth


def signed(batch, config):
    return batch.rewards.sum(1) * 2 - 1


def plain_gradient(tokens, config):
    return -tokens.advantages * tokens.logprobs, tokens.logprobs > 0


class AskAgain(Environment):
    async def reset(self, prompt):
        self.turns = 0

    async def step(self, text):
        self.turns += 1
        return Step([{"role": "user", "content": "Again"}] if self.turns < 2 else [], reward=0.25, counts={"steps": 1})
