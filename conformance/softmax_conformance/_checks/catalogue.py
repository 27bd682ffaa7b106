"""The list of checks: which cases each one runs, how it judges them, and to which ops it applies."""

from functools import partial

from .._case import ELEMENTWISE_OPS, OPS, ROW_OPS, Case
from .._compare import Finding
from .._inputs import edge_cases, exploration, plain, shapes, special_calls, values
from . import contracts, peers, properties
from .accuracy import edge_case
from .check import Check
from .contracts import Contract
from .probe import Probe

VALUE_OPS = (*ROW_OPS, "online")
SHIFT_FREE_OPS = (*ELEMENTWISE_OPS, "cross_entropy")  # which a shift of x leaves unchanged


def _peer(name: str) -> Check:
    return Check(f"vs-{name}", plain.for_peers, partial(peers.agrees_with, name), peer=name)


def _contract(name: str, contract: Contract) -> Check:
    def judge(probe: Probe, case: Case) -> Finding:
        problem = probe.problem(contract, case)
        return Finding.violation(problem) if problem else Finding()

    return Check(name, plain.typical, judge, OPS, contract=contract)


_ACCURACY = [
    Check("known-values", values.known_values, ops=VALUE_OPS),
    Check("offsets", values.offsets, ops=VALUE_OPS),
    Check("negative-rows", values.negative_rows, ops=VALUE_OPS),
    Check("ties", values.ties, ops=VALUE_OPS),
    Check("dominant-entry", values.dominant_entry, ops=VALUE_OPS),
    Check("ramps", values.ramps, ops=VALUE_OPS),
    Check("tiny-results", values.tiny_results, ops=VALUE_OPS),
    Check("minus-infinity", values.minus_infinity, ops=VALUE_OPS),
    Check("masks", values.masks, ops=["masked_softmax"]),
    Check("lengths", shapes.lengths),
    Check("long-rows", shapes.long_rows),
    Check("many-rows", shapes.many_rows),
    Check("inner-axes", shapes.inner_axes, feature="inner axes"),
    Check("joint-axes", shapes.joint_axes, feature="joint axes"),
    Check("random-small", exploration.small_arrays),
    Check("random-large", exploration.large_arrays, ops=VALUE_OPS),
    Check("gradient", special_calls.gradients, feature="gradients"),
    Check("chunking", special_calls.chunkings, ops=["online"]),
    Check("distribution", special_calls.distributions, ops=["sample"]),
    Check("offset-draws", special_calls.offset_distributions, ops=["sample"]),
]
_PROPERTIES = [
    Check("range", plain.typical, properties.in_range),
    Check("sum", plain.typical, properties.sums_to_one, ELEMENTWISE_OPS),
    Check("order", plain.typical, properties.keeps_order, ELEMENTWISE_OPS),
    Check("shift", plain.exactly_shiftable, properties.shift_invariant),
    Check("shift-bits", plain.two_one_zero, properties.shift_keeps_bits, SHIFT_FREE_OPS, strict_only=True),
    Check("permutation", plain.typical, properties.permutation_equivariant),
    Check("independent-rows", plain.batches, properties.rows_independent),
    Check("repeatable", plain.typical, properties.repeatable, VALUE_OPS),
    Check("seed", plain.two_one_zero, properties.uses_seed, ["sample"]),
]
_EDGE_CASES = [
    Check("nothing-kept", edge_cases.nothing_kept, edge_case, OPS),
    Check("plus-infinity", edge_cases.plus_infinity, edge_case, OPS),
    Check("nan", edge_cases.not_a_number, edge_case, OPS),
    Check("empty", edge_cases.empty, edge_case, VALUE_OPS),
    Check("masked-nan", edge_cases.masked_garbage, edge_case, ["masked_softmax"]),
    Check("bad-labels", edge_cases.bad_labels, edge_case, ["cross_entropy"]),
    Check("edge-gradient", edge_cases.edge_gradients, feature="gradients", strict_only=True),
]
_PEERS = [_peer(name) for name in peers.NAMES]
# These come last, because they also answer for what was seen during the other checks.
_CONTRACTS = [
    _contract("shape", contracts.wrong_shape),
    _contract("dtype", contracts.wrong_dtype),
    _contract("input-unchanged", contracts.modified_input),
    _contract("output-written", contracts.unwritten_output),
    _contract("quiet", contracts.noise),
]

CHECKS = {check.name: check for check in _ACCURACY + _PROPERTIES + _EDGE_CASES + _PEERS + _CONTRACTS}
