import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from softmax_conformance import Status, UsageError, check, replay

from conformance.gallery import WRONG

# Written by the first release. It must open in every later one, so never regenerate it.
VERSION_1 = Path(__file__).parent / "data" / "failure_version_1.json"


def replay_line(text):
    return shlex.split(re.search("softmax-conformance (replay .*)", text)[1])


def test_replay_fails_until_the_target_is_fixed(run, write_module):
    arguments = replay_line(run("check", "mine.py:unshifted", "--only", "known-values").out)
    (file,) = Path("softmax-failures").iterdir()
    assert arguments == ["replay", str(file), "mine.py:unshifted"]
    assert run(*arguments).status == 1
    assert run("replay", file, "numpy").status == 0
    write_module("unshifted = right")
    assert run(*arguments).status == 0


def stored_for(**target):
    fields = json.loads(VERSION_1.read_text())
    Path("sent.json").write_text(json.dumps(fields | {"target": fields["target"] | target}))
    return "sent.json"


@pytest.mark.parametrize(
    ("target", "named"),
    [
        ({"text": "mine.py:right"}, ["mine.py:right"]),
        ({"text": "mine:right", "axis": True}, ["mine:right", "--axis"]),
        ({"text": "touch 'ran'", "command": True}, ["--command", "touch 'ran'"]),
        ({"text": "python", "command": True}, ["--command", "python"]),
    ],
)
def test_a_file_alone_runs_no_code_that_it_names(run, write_module, target, named):
    write_module("open('ran', 'w').close()")
    outcome = run("replay", stored_for(**target))
    assert outcome.status == 2
    assert replay_line(outcome.err) == ["replay", "sent.json", *named]
    with pytest.raises(UsageError, match="not built in"):
        replay("sent.json")
    assert not Path("ran").exists()


def test_a_file_alone_may_name_a_built_in_target(run):
    assert run("replay", stored_for(text="numpy")).status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["unshifted", "lambda x, axis: unshifted(x), axis=True", "Target(softmax=unshifted)"]
)
def test_the_line_that_pytest_prints_works(run, target):
    Path("test_mine.py").write_text(
        "from softmax_conformance import Target, conformance_tests\nfrom mine import unshifted\n"
        f"test_it = conformance_tests({target}, only=['known-values'], failures_dir='my failures')\n"
    )
    printed = subprocess.run([sys.executable, "-m", "pytest"], capture_output=True, text=True).stdout
    outcome = run(*replay_line(printed))
    assert outcome.status == 1
    assert "no max shift" in outcome.out


def test_a_function_without_a_name_gets_a_line_of_python(tmp_path):
    failure = check(lambda x: x, fail_fast=True, failures_dir=tmp_path).failures[0].failure
    assert failure.details()["replay"] == f"softmax_conformance.replay({str(failure.file)!r}, your_function)"


def test_a_contract_replays_on_a_target_that_cannot_break_it(run):
    Path("dtype.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | {"check": "dtype"}))
    assert run("replay", "dtype.json", "python").status == 0


@pytest.mark.parametrize(
    "name",
    [
        "low_degree_exp",
        "float32_inside_float64",
        "bfloat16_sum_between_blocks",
        "joint_axes_one_after_another",
        "finite_mask_constant",
        "cotangent_ignored",
        "rescales_only_the_first_sum",
        "gumbel_noise_subtracted",
        "subtracts_in_place",
    ],
)
def test_every_kind_of_case_replays_bit_for_bit(name, tmp_path):
    failure = check(WRONG[name], fail_fast=True, failures_dir=tmp_path).failures[0].failure
    again = replay(failure.file, WRONG[name]).failure
    assert again.case.x.tobytes() == failure.case.x.tobytes()
    assert (again.finding.message, again.cause) == (failure.finding.message, failure.cause)
    with pytest.raises(UsageError, match="name the target"):
        replay(failure.file)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_version_1_opens_however_it_was_saved(write_module, start, newline):
    Path("saved.json").write_text(start + VERSION_1.read_text(), "utf-8", newline=newline)
    result = replay("saved.json", "mine.py:unshifted")
    assert result.status == Status.FAILED
    assert result.failure.case.x.tolist() == [[1000]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": "other"}, "not a failure file"),
        ({"version": 2}, "format version 2"),
        ({"check": "speed"}, "check must be one of"),
        ({"check": "chunking"}, "the op of chunking"),
        ({"target": {"colour": "red"}}, "colour"),
        ({"target": {"text": 3}}, "text must be a string; got 3"),
        ({"case": []}, "cannot replay"),
        ({"case": {"op": "softmax"}}, "'dtype' is missing"),
        ({"case": {"op": "softmax", "dtype": "float32", "shape": [10**12, 1], "x": [0]}}, "reshape"),
        ({"case": {"op": "softmax", "dtype": "float32", "shape": [1, 1], "x": [None]}}, "expected a number"),
        ({"case": {"op": "softmax", "dtype": "float32", "shape": [1, 1], "x": [0], "axis": 5}}, "axis 5"),
    ],
)
def test_a_damaged_file_is_one_line_and_status_2(run, change, cause):
    Path("damaged.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    outcome = run("replay", "damaged.json")
    assert outcome.status == 2
    (line,) = outcome.err.splitlines()
    assert cause in line


def test_a_failure_is_still_shown_when_its_file_cannot_be_saved(run):
    outcome = run("check", "mine.py:unshifted", "--only", "known-values", "--failures-dir", "mine.py")
    assert outcome.status == 1
    assert "no max shift" in outcome.out
    assert "no replay file was saved" in outcome.out
