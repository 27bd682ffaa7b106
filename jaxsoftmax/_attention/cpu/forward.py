"""The forward kernel: an online softmax between two matrix products, on scores that stay in cache."""

import math

from jaxsoftmax._attention.cpu.task import Span, Task
from jaxsoftmax._cpu import simd
from jaxsoftmax._cpu.matrices import (
    ROWS_AHEAD,
    Block,
    clear,
    columns,
    copy,
    copy_finite,
    multiply,
    transpose,
)
from jaxsoftmax._cpu.simd import Value, loop, where
from jaxsoftmax._cpu.vector_math import exp_nonpositive
from jaxsoftmax._cpu.vectors import Line, across_lanes

MOST_ROWS = 384
_STRIP_ROWS = 24
_BLOCK_KEYS = 256


def attend(task: Task) -> None:
    features, first = task.head.features, task.rows.start
    queries, softmax = task.block(MOST_ROWS, features), _OnlineSoftmax(task)
    keys_by_column, values = task.block(features, _BLOCK_KEYS), task.block(_BLOCK_KEYS, features)
    faults = task.block(1, _BLOCK_KEYS)
    scores, peaks = task.block(_STRIP_ROWS, _BLOCK_KEYS), task.block(_STRIP_ROWS, task.lanes)

    for row in loop(0, task.rows.length):
        copy(task.operands["query"][first + row], queries[row], features)

    for block in task.key_blocks(_BLOCK_KEYS):
        transpose(task.operands["key"], block.start, block.length, features, keys_by_column)
        _copy_values(task, block, values, faults[0])
        for rows, keys in task.strips(block, _STRIP_ROWS):
            top_row, offset = rows.start - first, keys.start - block.start
            factors = queries.at(top_row, 0), keys_by_column.at(0, offset)
            multiply(*factors, scores, rows.length, features, keys.length, add=False)
            # Apart, these two loops have short chains of dependence, and neighbouring rows overlap.
            for row in loop(0, rows.length):
                peaks[row].store(0, _mask(task, rows.start + row, keys, scores[row], faults.at(0, offset)[0]))
            for row in loop(0, rows.length):
                softmax.update(top_row + row, scores[row], keys.length, peaks[row].load())
            outputs = softmax.outputs.at(top_row, 0)
            multiply(scores, values.at(offset, 0), outputs, rows.length, keys.length, features, add=True)

    for row in loop(0, task.rows.length):
        softmax.finish(row, *(task.results[name][first + row] for name in ("output", "top", "total")))


def _copy_values(task: Task, keys: Span, values: Block, faults: Line) -> None:
    """A weight of 0 would not keep a NaN out of a sum. It goes to the key's scores instead, as a fault."""
    source, features = task.operands["value"], task.head.features
    for key in loop(0, keys.length):
        source[keys.start + key + ROWS_AHEAD].prefetch(features)
        clean = copy_finite(source[keys.start + key], values[key], features)
        faults.store(key, where(clean, simd.constant(0, task.scale.element), math.nan))


def _mask(task: Task, row: Value, keys: Span, products: Line, faults: Line) -> Value:
    """Turns a row's products into scores, `-inf` where masked, and returns the largest."""
    peak = simd.Variable(task.scale.like(-math.inf))
    for column, score, keep in task.scores(row, keys, products):
        score = where(keep, score + faults.load(column), -math.inf)
        products.store(column, score)
        peak.value = simd.greater(score, peak.value)
    return across_lanes(simd.greater, peak.value)


class _OnlineSoftmax:
    """Each row's largest score so far, and relative to it, the sums of its weights and weighted values."""

    def __init__(self, task: Task):
        self.features, self.lanes = task.head.features, task.lanes
        self.outputs = task.block(MOST_ROWS, self.features)
        self.tops, self.totals = task.block(MOST_ROWS, self.lanes), task.block(MOST_ROWS, self.lanes)
        for row in loop(0, task.rows.length):
            clear(self.outputs[row], self.features)
            self.tops[row].store(0, -math.inf)
            self.totals[row].store(0, 0)

    def update(self, row: Value, scores: Line, count: Value, peak: Value) -> None:
        """Turns more of a row's scores into weights, and rescales its sums to match."""
        earlier = self.tops[row].load()
        top = simd.greater(peak, earlier)
        shift = where(top.equals(-math.inf), 0, top)  # -inf minus itself would be NaN.
        total = simd.Variable(top.like(0))
        for column in loop(0, count, self.lanes):
            weights = exp_nonpositive(scores.load(column) - shift)
            scores.store(column, weights)
            total.value += weights
        shrink, output = exp_nonpositive(earlier - shift), self.outputs[row]
        self.tops[row].store(0, top)
        self.totals[row].store(0, simd.fma(self.totals[row].load(), shrink, total.value))
        for feature, _ in columns(self.features, self.lanes):
            output.store(feature, output.load(feature) * shrink)

    def finish(self, row: Value, output: Line, top: Line, total: Line) -> None:
        summed = across_lanes(Value.__add__, self.totals[row].load())
        self.totals[row].store(0, where(summed.equals(0), 1, summed))
        share = 1 / self.totals[row].load()
        for feature, mask in columns(self.features, self.lanes):
            output.store(feature, self.outputs[row].load(feature) * share, mask)
        top.store(0, self.tops[row].scalar())
        total.store(0, self.totals[row].scalar())
