"""Calling the kernels on arrays."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.formats.tree_ensembles import Ensemble
from toolkit.backends.trees import kernels
from toolkit.backends.trees.graphs import Sums
from toolkit.backends.trees.kernels import BLOCK
from toolkit.backends.trees.tables import tables_of

_Array = NDArray[Any]

# Walking this many rows takes about as long as one block does.
_FEW_ROWS = 16
# Waking another thread is worth it for about this many pairs of a row and a tree.
_PAIRS_FOR_A_THREAD = 200_000
_CACHE_LINE = 64


def tree_sums(
    ensemble: Ensemble, has_softmax: bool, threads: int, pool: ThreadPoolExecutor
) -> Sums:
    """Return an ensemble as a function from rows to their sums. Threads may share it."""
    least_width, targets = int(ensemble.features.max()) + 1, len(ensemble.base)
    base = ensemble.base if ensemble.base.any() else None
    # A category that is given in double may have no equal in float32.
    takes_single = ensemble.thresholds.dtype == np.float32 or not ensemble.is_equal.any()
    by_type: dict[Any, _Kernels] = {}

    def sums(rows: _Array) -> _Array:
        if (own := by_type.get(rows.dtype)) is None:
            dtype = np.dtype(np.float32 if takes_single and rows.dtype == np.float32 else float)
            own = by_type[rows.dtype] = _Kernels(ensemble, has_softmax, dtype)
        rows = np.ascontiguousarray(rows, own.dtype)
        count, width = rows.shape
        if width < least_width:
            raise ValueError(f"the trees read {least_width} columns, and got {width}")
        if count < _FEW_ROWS:
            found = np.zeros((count, targets))
            own.walk(own.header, rows, found, np.empty(own.walk_bytes, np.uint8), count, width)
        else:
            found = np.zeros((count + -count % BLOCK, targets))
            own.add_in_parts(rows, found, threads, pool)
            found = found[:count]
        return found if base is None else found + base

    return sums


class _Kernels:
    """The tables and the kernels for rows of one type."""

    def __init__(self, ensemble: Ensemble, has_softmax: bool, dtype: np.dtype[Any]) -> None:
        # The header has only the tables' addresses, so they must live as long as it does.
        self._tables = tables = tables_of(ensemble, dtype)
        self.dtype, self.header = dtype, kernels.header_of(tables, len(ensemble.base))
        kind = dtype.name, tables.values.dtype.name, has_softmax
        self.walk, self.walk_bytes = kernels.walk(*kind), kernels.walk_scratch(tables)
        self._many, self._many_bytes = self.walk, self.walk_bytes
        if len(tables.steps):
            self._many, self._many_bytes = kernels.blocks(*kind), kernels.blocks_scratch(tables)
        self._least_part = -(-_PAIRS_FOR_A_THREAD // (len(ensemble.roots) * BLOCK)) * BLOCK

    def add_in_parts(
        self, rows: _Array, sums: _Array, threads: int, pool: ThreadPoolExecutor
    ) -> None:
        size = max(self._least_part, len(sums) // (BLOCK * threads * 8) * BLOCK)
        # Each thread takes the next part when it is free, so a slow core delays no other.
        starts = iter(range(0, len(rows), size))

        def work() -> None:
            scratch = np.empty(self._many_bytes + _CACHE_LINE, np.uint8)
            # A vector that straddles two cache lines takes two loads.
            scratch = scratch[-scratch.ctypes.data % _CACHE_LINE :]
            for start in starts:
                part = rows[start : start + size]
                self._many(self.header, part, sums[start:], scratch, *part.shape)

        others = [pool.submit(work) for _ in range(1, min(threads, len(sums) // size))]
        work()
        for other in others:
            if not other.cancel():
                other.result()
