"""The machines that a run is planned for, and where Megatron's groups of ranks lie on them."""

from dataclasses import dataclass

from mcore_rl.recipe import ParallelConfig
from mcore_rl.recipe.layout import world_size


@dataclass(frozen=True)
class Cluster:
    """Equal nodes, which ranks fill in order. The last may have fewer GPUs."""

    gpus: int
    gpu_bytes: float
    gpus_per_node: int = 8
    host_bytes: float | None = None
    """Of one node, if known."""

    @property
    def nodes(self) -> list[int]:
        """The GPUs of each node."""
        return [min(self.gpus_per_node, self.gpus - first) for first in range(0, self.gpus, self.gpus_per_node)]


def nodes_spanned(parallel: ParallelConfig, gpus_per_node: int) -> dict[str, int]:
    """Counts, for TP, CP, EP and expert TP, the most nodes on which one group lies.

    Megatron numbers ranks with TP fastest, then CP, DP and PP. For experts the order is expert TP, EP, DP and PP.
    """

    def most(size: int, stride: int) -> int:
        firsts = (rank for rank in range(world_size(parallel)) if rank // stride % size == 0)
        return max(len({(first + stride * i) // gpus_per_node for i in range(size)}) for first in firsts)

    return {
        "TP": most(parallel.tp, 1),
        "CP": most(parallel.cp, parallel.tp),
        "EP": most(parallel.ep, parallel.etp),
        "expert TP": most(parallel.etp, 1),
    }
