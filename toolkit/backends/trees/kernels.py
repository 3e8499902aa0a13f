"""Kernels for tree ensembles, which LLVM compiles in memory for the CPU that runs them.

A CPU cannot predict a tree's branches, so neither kernel branches on a split.
`walk` takes one row down all the trees at once, a level at a time. `blocks` applies every split of
a tree to 128 rows at once, with one byte of a vector for each row. Both add the leaves in the order
of the trees, as the libraries do. `tables.py` describes the data.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray

from toolkit.backends.trees.tables import BINS, MISSING_BIN, Tables

BLOCK = 128
# Adding to this many rows' sums in turn hides the latency of an addition.
_SUMS = 8

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_POINTER, _DOUBLE = ir.PointerType(), ir.DoubleType()
_FLOATS = {"float32": ir.FloatType(), "float64": _DOUBLE}
_BYTES = ir.VectorType(_I8, BLOCK)
_TABLES = [field.name for field in fields(Tables)]

_compiling = threading.Lock()


def header_of(tables: Tables, targets: int) -> NDArray[np.int64]:
    """Return the kernels' first argument: the tables' addresses, and then their sizes."""
    addresses = [getattr(tables, name).ctypes.data for name in _TABLES]
    sizes = len(tables.features), len(tables.roots), len(tables.tiles), targets
    return np.array([*addresses, *sizes], np.int64)


class _Code(ir.IRBuilder):  # type: ignore[misc]
    """The body of a function that takes some NumPy arrays, a number of rows and their width."""

    def __init__(self, arrays: int) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_POINTER] * arrays + [_I64] * 2)
        function = ir.Function(ir.Module(), kind, "kernel")
        super().__init__(function.append_basic_block())
        *objects, self.count, self.width = function.args
        # An array's first field is the address of its data. Asking Python takes a microsecond.
        self.arrays = [
            self.get(self.at(own, _I8, object.__basicsize__), _POINTER) for own in objects
        ]

    def at(self, pointer: Any, kind: Any, *offsets: Any) -> Any:
        """Advance a pointer by some elements of a type."""
        for offset in offsets:
            index = _I64(offset) if isinstance(offset, int) else offset
            pointer = self.gep(pointer, [index], source_etype=kind)
        return pointer

    def get(self, pointer: Any, kind: Any, *offsets: Any) -> Any:
        return self.load(self.at(pointer, kind, *offsets), typ=kind, align=1)

    def put(self, value: Any, pointer: Any, *offsets: Any) -> None:
        self.store(value, self.at(pointer, value.type, *offsets), align=1)

    def index(self, pointer: Any, kind: Any, *offsets: Any) -> Any:
        return self.zext(self.get(pointer, kind, *offsets), _I64)

    def times(self, value: Any, factor: Any) -> Any:
        return self.mul(value, _I64(factor) if isinstance(factor, int) else factor)

    def variable(self, value: Any) -> Any:
        with self.goto_block(self.function.entry_basic_block):
            self.position_at_start(self.block)
            place = self.alloca(value.type)
        self.store(value, place)
        return place

    def splat(self, value: Any, lanes: int = BLOCK) -> Any:
        first = self.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
        return self.shuffle_vector(first, first, ir.VectorType(_I32, lanes)(None))

    @contextmanager
    def loop(self, stop: Any, start: Any = 0, step: int = 1) -> Iterator[Any]:
        start, stop = (_I64(own) if isinstance(own, int) else own for own in (start, stop))
        counter = self.variable(start)
        with self.as_long_as(lambda: self.icmp_signed("<", self.load(counter), stop)):
            yield (now := self.load(counter))
            self.store(self.add(now, _I64(step)), counter)

    @contextmanager
    def as_long_as(self, condition: Callable[[], Any]) -> Iterator[None]:
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, after)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(after)

    def compiled(self) -> Callable[..., None]:
        """Return the function. It releases the GIL while it runs."""
        self.ret_void()
        with _compiling:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            machine = binding.Target.from_triple(
                binding.get_process_triple()
            ).create_target_machine(binding.get_host_cpu_name(), _cpu_features(), opt=2, jit=True)
            self.module.triple, self.module.data_layout = machine.triple, str(machine.target_data)
            module = binding.parse_assembly(str(self.module))
            tuning = binding.create_pipeline_tuning_options(speed_level=1)
            tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
            passes = binding.create_pass_builder(machine, tuning)
            passes.getModulePassManager().run(module, passes)
            engine = binding.create_mcjit_compiler(module, machine)
            engine.finalize_object()
            address = engine.get_function_address("kernel")
        kinds = [ctypes.py_object] * len(self.arrays) + [ctypes.c_int64] * 2
        function: Any = ctypes.CFUNCTYPE(None, *kinds)(address)
        # The engine owns the machine code.
        function.engine = engine
        return function  # type: ignore[no-any-return]


def _cpu_features() -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:
        # On some systems LLVM knows the features from the CPU's name alone.
        return ""


class _TreeCode(_Code):
    """A kernel that takes the header, the rows, the float64 sums to add to, and scratch memory."""

    def __init__(self, row_type: str, sum_type: str) -> None:
        super().__init__(4)
        header, self.rows, self.sums, self.scratch = self.arrays
        self.number, self.amount = _FLOATS[row_type], _FLOATS[sum_type]
        self.table = {name: self.get(header, _POINTER, at) for at, name in enumerate(_TABLES)}
        sizes = (self.get(header, _I64, len(_TABLES) + at) for at in range(4))
        self.columns, self.trees, self.tiles, self.targets = sizes

    def value(self, row: Any, column: Any) -> Any:
        feature = self.index(self.table["features"], _I32, column)
        return self.get(self.rows, self.number, feature, self.times(row, self.width))

    def threshold(self, column: Any, *place: Any) -> Any:
        return self.get(self.table["thresholds"], self.number, self.times(column, BINS), *place)

    def add_leaves(self, first_row: Any, rows: int, leaves: Any, leaf_type: Any) -> None:
        """Add to some rows' sums. `leaves` holds, for each tree, the leaf that each row reached."""
        lanes, is_single = min(rows, _SUMS), self.amount != _DOUBLE
        with self.loop(self.tiles) as tile:
            tiles, place = self.table["tiles"], self.times(tile, 3)
            target, start, stop = (self.index(tiles, _I32, place, at) for at in range(3))
            with self.loop(rows, step=lanes) as row:
                first = self.times(self.add(first_row, row), self.targets)
                places = [
                    self.at(self.sums, _DOUBLE, target, first, self.times(self.targets, lane))
                    for lane in range(lanes)
                ]
                totals = [self.fptrunc(self.get(own, _DOUBLE), self.amount) for own in places]
                totals = list(map(self.variable, totals))
                with self.loop(stop, start) as term:
                    terms, place = self.table["terms"], self.times(term, 2)
                    tree, offset = (self.index(terms, _I32, place, at) for at in range(2))
                    reached = self.at(leaves, leaf_type, row, self.times(tree, rows))
                    values = self.at(self.table["values"], self.amount, offset)
                    # Loads are the limit here, so one load reads the leaves of all these rows.
                    bits = leaf_type.width
                    packed = self.index(reached, ir.IntType(bits * lanes))
                    for lane, total in enumerate(totals):
                        leaf = self.and_(self.lshr(packed, _I64(bits * lane)), _I64(2**bits - 1))
                        amount = self.get(values, self.amount, leaf)
                        self.store(self.fadd(self.load(total), amount), total)
                for own, total in zip(places, map(self.load, totals), strict=True):
                    self.put(self.fpext(total, _DOUBLE) if is_single else total, own)

    def softmax(self) -> None:
        """Replace each row's sums by their softmax."""
        exp = self.module.declare_intrinsic("llvm.exp", [_DOUBLE])
        with self.loop(self.count) as row:
            scores = self.at(self.sums, _DOUBLE, self.times(row, self.targets))
            best, total = self.variable(_DOUBLE(-np.inf)), self.variable(_DOUBLE(0))
            with self.loop(self.targets) as at:
                pair = self.get(scores, _DOUBLE, at), self.load(best)
                self.store(self.select(self.fcmp_ordered(">", *pair), *pair), best)
            with self.loop(self.targets) as at:
                power = self.call(exp, [self.fsub(self.get(scores, _DOUBLE, at), self.load(best))])
                self.put(power, scores, at)
                self.store(self.fadd(self.load(total), power), total)
            with self.loop(self.targets) as at:
                self.put(self.fdiv(self.get(scores, _DOUBLE, at), self.load(total)), scores, at)


def walk_scratch(tables: Tables) -> int:
    return 8 * len(tables.roots) + len(tables.features)


@cache
def walk(row_type: str, sum_type: str, has_softmax: bool) -> Callable[..., None]:
    c = _TreeCode(row_type, sum_type)
    leaves, active = c.scratch, c.at(c.scratch, _I32, c.trees)
    bins = c.at(active, _I32, c.trees)
    with c.loop(c.count) as row:
        with c.loop(c.columns) as column:
            value, below = c.value(row, column), _I64(0)
            for power in reversed(range(8)):
                is_above = c.fcmp_ordered(">", value, c.threshold(column, below, 2**power - 1))
                below = c.add(below, c.shl(c.zext(is_above, _I64), _I64(power)))
            is_missing = c.fcmp_unordered("uno", value, value)
            c.put(c.select(is_missing, _I8(MISSING_BIN), c.trunc(below, _I8)), bins, column)
        # Each pass takes the trees that have not reached a leaf down by one node.
        with c.loop(c.trees) as tree:
            c.put(c.get(c.table["roots"], _I32, tree), active, tree)
        remaining = c.variable(c.trees)
        with c.as_long_as(lambda: c.icmp_signed(">", c.load(remaining), _I64(0))):
            kept = c.variable(_I64(0))
            with c.loop(c.load(remaining)) as turn:
                node = c.at(c.table["nodes"], _I32, c.times(c.index(active, _I32, turn), 4))
                shifted = c.sub(c.get(bins, _I8, c.index(node, _I16, 6)), c.get(node, _I8, 14))
                passes = c.icmp_signed("<", shifted, c.get(node, _I8, 15))
                child, tree = c.get(node, _I32, c.zext(passes, _I64)), c.index(node, _I32, 2)
                c.put(child, active, c.load(kept))
                c.put(leaf := c.not_(child), leaves, tree)
                c.store(c.add(c.load(kept), c.zext(c.lshr(leaf, _I32(31)), _I64)), kept)
            c.store(c.load(kept), remaining)
        c.add_leaves(row, 1, leaves, _I32)
    if has_softmax:
        c.softmax()
    return c.compiled()


def blocks_scratch(tables: Tables) -> int:
    return BLOCK * (len(tables.roots) + len(tables.features) + 8)


@cache
def blocks(row_type: str, sum_type: str, has_softmax: bool) -> Callable[..., None]:
    """The sums must have room for a whole number of blocks."""
    c = _TreeCode(row_type, sum_type)
    values, bins = c.scratch, c.at(c.scratch, _DOUBLE, BLOCK)
    leaves, last_row = c.at(bins, _BYTES, c.columns), c.sub(c.count, _I64(1))
    bits = 8 * np.dtype(row_type).itemsize
    lanes = 1024 // bits
    counters, some_bytes = ir.VectorType(ir.IntType(bits), lanes), ir.VectorType(_I8, lanes)
    with c.loop(c.count, step=BLOCK) as first_row:
        with c.loop(c.columns) as column:
            with c.loop(BLOCK, step=_SUMS) as group:
                for lane in (c.add(group, _I64(at)) for at in range(_SUMS)):
                    row = c.add(first_row, lane)
                    row = c.select(c.icmp_signed("<", row, last_row), row, last_row)
                    c.put(c.value(row, column), values, lane)
            with c.loop(BLOCK // lanes) as part:
                value = c.get(values, ir.VectorType(c.number, lanes), part)
                below = c.variable(counters(None))
                with c.loop(c.index(c.table["counts"], _I32, column)) as at:
                    is_above = c.fcmp_ordered(">", value, c.splat(c.threshold(column, at), lanes))
                    c.store(c.sub(c.load(below), c.sext(is_above, counters)), below)
                missing = c.sext(c.fcmp_unordered("uno", value, value), counters)
                found = c.trunc(c.or_(c.load(below), missing), some_bytes)
                c.put(found, c.at(bins, _BYTES, column), part)
        with c.loop(c.trees) as tree:
            leaf = c.variable(_BYTES(None))
            start, stop = (c.index(c.table["starts"], _I32, tree, at) for at in range(2))
            steps = c.table["steps"]
            is_symmetric = c.icmp_signed("==", c.get(steps, _I8, c.times(start, 6), 5), _I8(0))
            middle = c.select(is_symmetric, stop, start)
            for is_level, bounds in ((True, (middle, start)), (False, (stop, middle))):
                with c.loop(*bounds) as at:
                    step = c.at(steps, _I16, c.times(at, 3))
                    shift, limit, first, skip = (c.splat(c.get(step, _I8, n)) for n in range(2, 6))
                    shifted = c.sub(c.get(bins, _BYTES, c.index(step, _I16)), shift)
                    passes, now = c.icmp_signed("<", shifted, limit), c.load(leaf)
                    if is_level:
                        c.store(c.sub(c.add(now, now), c.sext(passes, _BYTES)), leaf)
                    else:
                        moves = c.sext(c.and_(passes, c.icmp_signed("==", now, first)), _BYTES)
                        c.store(c.add(now, c.and_(moves, skip)), leaf)
            c.put(c.load(leaf), leaves, tree)
        c.add_leaves(first_row, BLOCK, leaves, _I8)
    if has_softmax:
        c.softmax()
    return c.compiled()
