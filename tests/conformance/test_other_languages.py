"""The examples, and the adapters for C, ONNX and JSON lines."""

import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from softmax_conformance import UsageError, check

EXAMPLES = Path(__file__).parents[2] / "conformance" / "examples"

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def build_c(source):
    Path("kernel.c").write_text(source)
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "kernel.c", "-o", "kernel.so", "-lm"], check=True)


@pytest.mark.slow
def test_python_example():
    assert check(f"{EXAMPLES}/softmax.py:softmax")
    assert not check(f"{EXAMPLES}/softmax.py:unshifted", fail_fast=True)


@pytest.mark.slow
@needs_gcc
def test_c_example(write_module):
    build_c((EXAMPLES / "softmax.c").read_text())
    assert check("kernel.so:softmax")
    assert check("kernel.so:online_softmax")
    with pytest.raises(UsageError, match="missing"):
        check("kernel.so:missing")


@needs_gcc
@pytest.mark.parametrize(
    ("body", "name", "problem"),
    [
        ("softmax(x, y, rows - 1, n);", "output-written", "unwritten"),
        ("softmax(x, y, rows, n); y[rows * n] = 0;", "shape", "wrote outside its buffers"),
        ("softmax(x, y, rows, n); x[0] = 7;", "input-unchanged", "changed its input"),
        ('softmax(x, y, rows, n); __builtin_printf("%d", (int)n);', "quiet", "printed"),
        ("softmax(x, y, rows, n); if (n > 2) __builtin_trap();", "shape", "crashed"),
    ],
)
def test_faults_that_only_c_can_have(write_module, body, name, problem):
    example = (EXAMPLES / "softmax.c").read_text()
    build_c(f"{example}\nvoid faulty(float *x, float *y, int64_t rows, int64_t n) {{ {body} }}")
    (result,) = check("kernel.so:faulty", only=[name]).failures
    assert problem in result.failure.finding.message


def test_onnx_example(write_module):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    runpy.run_path(str(EXAMPLES / "make_onnx_model.py"))
    assert check("softmax.onnx")
    assert not check("softmax.onnx", op="log_softmax", fail_fast=True)

    model = onnx.load("softmax.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 10
    onnx.save(model, "fixed.onnx")
    with pytest.raises(UsageError, match="dynamic axes"):
        check("fixed.onnx")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node")
def test_typescript_example(run):
    built = shutil.ignore_patterns("node_modules", "build")
    shutil.copytree(EXAMPLES / "typescript", ".", ignore=built, dirs_exist_ok=True)
    for command in (["npm", "ci"], ["npm", "run", "build"]):
        subprocess.run(command, check=True, capture_output=True)
    assert run("check", "--command", "node build/loop.js").status == 0
    spread = run("check", "--command", "node build/spread.js", "--only", "lengths", "--only", "long-rows")
    assert "1 passed, 1 failed" in spread.out
    assert "RangeError: Maximum call stack size exceeded" in spread.out
    assert "a row passed as call arguments" in spread.out


def program(write_module, body):
    write_module(f"""
        import json, sys
        for line in sys.stdin:
            request = json.loads(line)
            x = np.array([float(value) for value in request["x"]]).reshape(request["shape"])
            x[~np.reshape(request.get("mask", x == x), x.shape)] = -np.inf
            answer = json.dumps({{"y": right(x).ravel().tolist()}})
            {body}
    """)
    return shlex.join([sys.executable, "-u", "mine.py"])


@pytest.mark.parametrize("body", ["print(answer)", "print(answer); break", "print(answer, end='\\r\\n')"])
def test_a_command_may_serve_many_requests_or_one(run, write_module, body):
    command = program(write_module, body)
    assert run("check", "--command", command, "--op", "masked_softmax", "--only", "negative-rows").status == 0


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("print('ready'); print(answer)", "printed 'ready'"),
        ("print('{\"y\": [null]}')", "got None"),
        ("print('{\"y\": []}')", "returned shape (0,)"),
        ("sys.exit('out of memory')", "exited with status 1: out of memory"),
        ("pass", "never flushed"),
    ],
)
def test_a_command_that_breaks_the_protocol_fails(run, write_module, body, problem):
    outcome = run("check", "--command", program(write_module, body), "--only", "shape", "--timeout", 3)
    assert outcome.status == 1
    assert problem in outcome.out
    (file,) = Path("softmax-failures").iterdir()
    assert run("replay", file, "--command", program(write_module, "print(answer)")).status == 0


@needs_gcc
def test_a_contract_that_cannot_be_broken_is_not_counted_as_passed(write_module):
    def checked(target, **options):
        report = check(target, only=["dtype", "input-unchanged", "output-written", "quiet"], **options)
        return [result.check for result in report.results]

    build_c((EXAMPLES / "softmax.c").read_text())
    assert checked("mine.py:right") == ["dtype", "input-unchanged", "quiet"]
    assert checked("python", op="softmax", dtype="float32") == ["input-unchanged", "quiet"]
    assert checked("kernel.so:softmax") == ["input-unchanged", "output-written", "quiet"]
    assert checked(program(write_module, "print(answer)"), command=True) == ["quiet"]


def test_a_command_is_never_given_to_a_shell(run, write_module):
    command = program(write_module, "print(answer)") + " ; touch injected"
    assert run("check", "--command", command, "--only", "shape").status == 0
    assert not Path("injected").exists()
