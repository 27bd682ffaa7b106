"""The backward kernel, which computes each strip of scores again rather than store them all."""

import math

from jaxsoftmax._attention.cpu.task import Span, Task
from jaxsoftmax._cpu import simd
from jaxsoftmax._cpu.matrices import clear, columns, copy, copy_finite, multiply, transpose
from jaxsoftmax._cpu.simd import Value, loop, where
from jaxsoftmax._cpu.vector_math import exp_nonpositive
from jaxsoftmax._cpu.vectors import Line, cover

_STRIP_ROWS = 48
_BLOCK_KEYS = 256


def differentiate(task: Task) -> None:
    features, given, gradients = task.head.features, task.operands, task.results
    keys_by_column, values_by_column = (task.block(features, _BLOCK_KEYS) for _ in range(2))
    finite_keys, d_keys, d_values = (task.block(_BLOCK_KEYS, features) for _ in range(3))
    queries, finite_queries, d_outputs, d_queries = (task.block(_STRIP_ROWS, features) for _ in range(4))
    weights, d_scores = (task.block(_STRIP_ROWS, _BLOCK_KEYS) for _ in range(2))

    _clear_gradients(task)
    for block in task.key_blocks(_BLOCK_KEYS):
        transpose(given["key"], block.start, block.length, features, keys_by_column)
        transpose(given["value"], block.start, block.length, features, values_by_column)
        for key in loop(0, block.length):
            copy_finite(given["key"][block.start + key], finite_keys[key], features)
            clear(d_keys[key], features)
            clear(d_values[key], features)

        for rows, keys in task.strips(block, _STRIP_ROWS):
            offset, height, width = keys.start - block.start, rows.length, keys.length
            for row in loop(0, height):
                copy(given["query"][rows.start + row], queries[row], features)
                copy_finite(queries[row], finite_queries[row], features)
                copy_finite(given["output"][rows.start + row], d_outputs[row], features)
            multiply(queries, keys_by_column.at(0, offset), weights, height, features, width, add=False)
            multiply(d_outputs, values_by_column.at(0, offset), d_scores, height, features, width, add=False)
            for row in loop(0, height):
                _differentiate_softmax(task, rows.start + row, keys, weights[row], d_scores[row])
            multiply(weights.T, d_outputs, d_values.at(offset, 0), width, height, features, add=True)
            multiply(d_scores.T, finite_queries, d_keys.at(offset, 0), width, height, features, add=True)
            multiply(d_scores, finite_keys.at(offset, 0), d_queries, height, width, features, add=False)
            for row in loop(0, height):
                _add(d_queries[row], task.scale, gradients["query"][rows.start + row], features)

        for key in loop(0, block.length):
            _add(d_keys[key], task.scale, gradients["key"][block.start + key], features)
            _add(d_values[key], 1, gradients["value"][block.start + key], features)


def _clear_gradients(task: Task) -> None:
    for row in loop(*task.rows):
        clear(task.results["query"][row], task.head.features)
        if "bias" in task.results:
            for column, mask in cover(0, task.keys, task.lanes):
                task.results["bias"][row].store(column, 0, mask)
    for key in loop(0, task.keys):
        clear(task.results["key"][key], task.head.features)
        clear(task.results["value"][key], task.head.features)


def _differentiate_softmax(task: Task, row: Value, keys: Span, products: Line, slopes: Line) -> None:
    """Turns a row's products into weights, and the weights' gradients into the scores'."""
    top, share, mean = (task.operands[name][row].splat() for name in ("top", "share", "mean"))
    for column, score, keep in task.scores(row, keys, products):
        live = keep & score.differs(-math.inf)
        weight = exp_nonpositive(score - top) * share
        products.store(column, where(live, weight, 0))
        slopes.store(column, where(live, weight * (slopes.load(column) - mean), 0))
    if "bias" in task.results:
        d_bias = task.results["bias"][row]
        for column, mask in cover(0, keys.length, task.lanes):
            key = keys.start + column
            d_bias.store(key, d_bias.load(key, mask) + slopes.load(column), mask)


def _add(source: Line, factor: Value | float, target: Line, count: int) -> None:
    for column, mask in columns(count, target.lanes):
        target.store(column, simd.fma(source.load(column), factor, target.load(column, mask)), mask)
