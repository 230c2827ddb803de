"""The scores of Qwen4's indexer, without a tensor for each of its heads."""

import torch
import triton
import triton.language as tl

ROWS, COLUMNS = 64, 128


@triton.jit(do_not_specialize=["rows", "columns"])
def _scores(
    Q, K, FINISHED, OUT, rows, columns,
    H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    own = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    blocks, channels = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.arange(0, WIDTH)
    keys = tl.load(K + blocks * D + channels[:, None], (blocks < columns) & (channels[:, None] < D), 0.0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for head in range(H):
        query = tl.load(Q + (own * H + head) * D + channels[None, :], (own < rows) & (channels[None, :] < D), 0.0)
        total += tl.maximum(tl.dot(query, keys), 0.0)
    total = tl.where(blocks < tl.load(FINISHED + own, own < rows), total, float("-inf"))
    tl.store(OUT + own * columns + blocks, total, (own < rows) & (blocks < columns))


def block_scores(query: torch.Tensor, keys: torch.Tensor, finished: torch.Tensor) -> torch.Tensor:
    (rows, heads, size), scores = query.shape, query.new_empty(len(query), len(keys), dtype=torch.float32)
    grid, width = (triton.cdiv(rows, ROWS), triton.cdiv(len(keys), COLUMNS)), max(16, triton.next_power_of_2(size))
    tensors = query.contiguous(), keys.contiguous(), finished.clone(), scores  # an unaligned slice would compile anew
    _scores[grid](*tensors, rows, len(keys), heads, size, width, ROWS, COLUMNS)
    return scores
