"""A fixed sequence of kernel calls that runs as one compiled call, on any number of threads.

Each node's outputs are partitioned among the threads, and never its sums, so results do not depend on their number.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from sb3_dpg.jit.compilation import get_kernel_address
from sb3_dpg.jit.simd import SIMD_WIDTH, allocate_aligned
from sb3_dpg.jit.struct_ref import pack_struct
from sb3_dpg.jit.thread_pool import CALL_WORDS, ThreadPool, run_serially

MIN_TASK_COST = 400_000
"""A smaller task, about 10 microseconds, gains less than its barrier and its cache misses cost."""


class Tile(NamedTuple):
    """The part of a node's outputs that one call computes: `start <= index < stop` on each axis."""

    row_start: int
    row_stop: int
    column_start: int
    column_stop: int
    workspace: np.ndarray
    """Aligned float32 memory that no concurrent call uses. It holds arbitrary values."""


_TILE_TYPE = pack_struct(Tile(0, 0, 0, 0, np.zeros(0, np.float32)))[0]


class Partition(NamedTuple):
    """How a node's outputs may be divided among threads."""

    axis: int
    """0 divides the rows, 1 the columns."""
    group: Hashable
    """No barrier separates consecutive nodes of one group. A tile may then depend only on the same range of those."""
    granularity: int = SIMD_WIDTH
    """Each tile starts at a multiple of this."""


@dataclasses.dataclass(frozen=True, eq=False)
class KernelNode:
    """The call `kernel(operands, tile)`, for tiles that cover `shape`."""

    kernel: Callable[[Any, Tile], None]
    operands: tuple[Any, ...]
    """A NamedTuple that `pack_struct` accepts."""
    shape: tuple[int, int] = (0, 0)
    partition: Partition | None = None
    """None runs it as one tile."""
    cost: float = 0
    """Its approximate duration, in multiplications of a dense matmul."""
    workspace_size: int = 0
    make_error: Callable[[], Exception] | None = None
    """Returns the exception to raise if the kernel raises one."""

    @functools.cached_property
    def _binding(self) -> tuple[int, int, np.ndarray]:
        struct_type, table = pack_struct(self.operands)
        return get_kernel_address(self.kernel, struct_type, _TILE_TYPE), table.ctypes.data, table

    def get_call_words(self, part: int, n_parts: int) -> list[int]:
        """Return the kernel's address, its operands' and the bounds of one of `n_parts` tiles, or [] if it is empty."""
        bounds = [0, self.shape[0], 0, self.shape[1]]
        if self.partition is not None and n_parts > 1:
            axis, _, granularity = self.partition
            size, n_units = self.shape[axis], max(round(self.shape[axis] / granularity), 1)
            # Rounding up gives the calling thread a largest tile, so that its waits indicate contention.
            start, stop = (granularity * math.ceil(n_units * index / n_parts) for index in (part, part + 1))
            start, stop = (size if bound == granularity * n_units else bound for bound in (start, stop))
            bounds[2 * axis : 2 * axis + 2] = start, stop
            if start == stop:
                return []
        return [*self._binding[:2], *bounds]


class Branches(NamedTuple):
    """Sequences of nodes that do not depend on each other."""

    sequences: list[list["Node"]]


Node = KernelNode | Branches | Callable[[], Any]
"""A callable runs in Python, between two compiled calls."""

_Call = tuple[KernelNode, list[int]]
_Stage = list[list[_Call]]
"""The calls of each thread, which may be none."""


def _flatten(nodes: Iterable[Node]) -> list[Any]:
    return [
        leaf
        for node in nodes
        for leaf in (_flatten(itertools.chain(*node.sequences)) if isinstance(node, Branches) else [node])
    ]


def _schedule(nodes: list[Any], n_threads: int) -> list[_Stage]:
    """Return the stages of `nodes`, which include no callable. Each has a list of calls for each of `n_threads`."""
    stages: list[_Stage] = []
    for _, members in itertools.groupby(
        nodes, lambda node: id(node) if isinstance(node, Branches) else _get_group(node)
    ):
        group = list(members)
        max_tasks = max(min(int(sum(node.cost for node in _flatten(group)) / MIN_TASK_COST), n_threads), 1)
        if isinstance(group[0], Branches):
            new_stages = _schedule_branches(group[0].sequences, max_tasks)
        else:
            n_parts = 1 if group[0].partition is None else max_tasks
            calls = ([(node, node.get_call_words(part, n_parts)) for node in group] for part in range(n_parts))
            new_stages = [[[(node, words) for node, words in task if words] for task in calls]]
        for stage in new_stages:
            stage += [[] for _ in range(n_threads - len(stage))]
            if stages and not any(stages[-1][1:]) and not any(stage[1:]):
                stages[-1][0] += stage[0]
            else:
                stages.append(stage)
    return stages


def _get_group(node: KernelNode) -> Hashable:
    return node.partition and (node.partition.group,)


def _schedule_branches(sequences: list[list[Node]], n_threads: int) -> list[_Stage]:
    """Give each sequence its own threads if they divide evenly, so that its arrays stay in those threads' caches."""
    n_teams = math.gcd(len(sequences), n_threads)
    team_size = n_threads // n_teams
    schedules: list[Any] = [
        _schedule([*itertools.chain(*sequences[team::n_teams])], team_size) for team in range(n_teams)
    ]
    idle_stage: _Stage = [[]] * team_size
    return [
        [list(task) for stage in team_stages for task in stage]
        for team_stages in itertools.zip_longest(*schedules, fillvalue=idle_stage)
    ]


class _Segment:
    """Consecutive nodes without a callable, as tables for the thread pool."""

    def __init__(self, nodes: list[Any]) -> None:
        self._nodes = nodes
        self._stages: dict[int, np.ndarray] = {}
        self._workspaces: list[np.ndarray] = []
        self._calls: list[np.ndarray] = []  # the stages hold only their addresses
        self.nodes_by_call: dict[int, KernelNode] = {}

    def get_stages(self, n_threads: int) -> np.ndarray:
        """Return the `stages` of `ThreadPool.run_stages`."""
        if n_threads not in self._stages:
            stages = [
                [self._pack_task(task, thread_index) for thread_index, task in enumerate(filter(None, stage))]
                for stage in _schedule(self._nodes, n_threads)
            ]
            width = max(map(len, stages))
            self._stages[n_threads] = np.array([stage + [0] * (width - len(stage)) for stage in stages], np.int64)
        return self._stages[n_threads]

    def _pack_task(self, task: list[_Call], thread_index: int) -> int:
        if thread_index == len(self._workspaces):
            size = max(node.workspace_size for node in _flatten(self._nodes))
            self._workspaces.append(allocate_aligned(size))
        workspace_words = [self._workspaces[thread_index].ctypes.data, len(self._workspaces[thread_index])]
        calls = np.array([words + workspace_words for _, words in task] + [[0] * CALL_WORDS], np.int64)
        self._calls.append(calls)
        address = calls.ctypes.data
        self.nodes_by_call |= {address + index * calls.strides[0]: node for index, (node, _) in enumerate(task)}
        return address


class TaskGraph:
    """Runs `nodes` in order. It is compiled on first use, and must not run in two threads at once."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    @functools.cached_property
    def _steps(self) -> list[Any]:
        nodes: list[Node] = []
        for node in self.nodes:
            leaves = _flatten([node])
            nodes += leaves if any(map(callable, leaves)) else [node]
        return [
            step
            for is_callable, members in itertools.groupby(nodes, callable)
            for step in (members if is_callable else [_Segment(list(members))])
        ]

    def run(self, pool: ThreadPool | None = None, max_threads: int = 1) -> None:
        """Run all nodes on up to `max_threads` threads of `pool`, or in the calling thread if there is no pool."""
        for step in self._steps:
            if not isinstance(step, _Segment):
                step()
            elif failed_call := (
                run_serially(step.get_stages(1)) if pool is None else pool.run_stages(step.get_stages, max_threads)
            ):
                node = step.nodes_by_call[failed_call]
                raise node.make_error() if node.make_error else RuntimeError(f"The kernel {node.kernel} failed")
