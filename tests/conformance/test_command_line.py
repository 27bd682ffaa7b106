import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

QUICK = ("--only", "known-values", "--only", "dtype")


def test_a_name_that_the_terminal_cannot_show(write_module):
    Path("mine.py").rename("café.py")
    command = [sys.executable, "-m", "softmax_conformance", "check", "café.py:right", *QUICK]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert done.returncode == 0 and b"caf\\xe9.py:right conforms" in done.stdout


@pytest.mark.slow
def test_a_default_check_passes_without_jax_and_leaves_no_files(write_module, tmp_path_factory):
    trap = tmp_path_factory.mktemp("trap")
    (trap / "jax.py").write_text(f"open({str(trap / 'imported')!r}, 'w')\nraise ImportError")
    environment = os.environ | {"PYTHONPATH": str(trap), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "softmax_conformance", "check", "mine.py:right"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "mine.py:right conforms" in done.stdout
    assert ("jaxsoftmax[tensorflow]" in done.stdout) == (find_spec("tensorflow") is None)
    assert not (trap / "imported").exists()
    assert os.listdir() == ["mine.py"]


def test_a_failure_shows_input_values_cause_and_replay_file(run):
    outcome = run("check", "mine:right", *QUICK, "mine:unshifted")
    assert outcome.status == 1
    for text in ("x = [[1000]]", "[nan]", "no max shift: exp overflows", "mine:right conforms"):
        assert text in outcome.out
    (file,) = Path("softmax-failures").iterdir()
    assert f"softmax-conformance replay {file}" in outcome.out


def test_the_bare_command_compares_libraries(run):
    outcome = run("--dtype", "float32", *QUICK)
    assert outcome.status == 0
    (heading,) = [line.split() for line in outcome.out.splitlines() if line.startswith("check")]
    assert heading[1:] == ["jaxsoftmax", "python", "numpy", *["tensorflow"] * bool(find_spec("tensorflow"))]


def test_calling_conventions(run, write_module):
    write_module("""
        def on_lists(row, label):
            assert type(row) is list and type(row[0]) is float and type(label) is int
            return max(row) - row[label] + np.log(np.exp(np.subtract(row, max(row))).sum())

        def ignores_axis(x, axis):
            return right(x)
    """)
    assert run("check", "mine.py:on_lists", "--op", "cross_entropy", "--array", "list", *QUICK).status == 0
    assert run("check", "mine.py:ignores_axis", "--axis", *QUICK).status == 0
    assert run("check", "mine.py:ignores_axis", "--axis", "--only", "inner-axes").status == 1


@pytest.mark.slow
def test_runs_repeat_exactly_and_the_seed_matters(run):
    def report(seed):
        checks = ("--only", "random-small", "--only", "ties")
        run("check", "mine.py:unshifted", *checks, "--seed", seed, "--json", "r")
        return Path("r").read_text()

    first = report(1)
    assert report(1) == first
    assert json.loads(report(2))["targets"][0]["results"] != json.loads(first)["targets"][0]["results"]


def test_reports_agree_and_keep_target_text_as_text(run, write_module):
    write_module("""
        def hostile(x):
            if x.max() > 500:
                raise ValueError("<script>[/bold]\\x1b[2J\\x00&")
            return right(x)
    """)
    reports = ("--json", "r.json", "--junit", "r.xml", "--html", "r.html")
    outcome = run("check", "mine.py:hostile", *QUICK, "--only", "ties", "--only", "nan", *reports)
    assert "<script>[/bold]\\x1b[2J" in outcome.out

    document = json.loads(Path("r.json").read_text())
    statuses = {result["check"]: result["status"] for result in document["targets"][0]["results"]}
    assert statuses == {"known-values": "failed", "ties": "passed", "nan": "reported", "dtype": "failed"}
    assert document["conforms"] is False

    (suite,) = ElementTree.parse("r.xml").getroot()
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("4", "2", "1")
    assert "<script>" in suite.find("testcase/failure").text

    page = Path("r.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count("<svg") == 2
    assert "<circle" in page


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_known_failures_file(run, start, newline):
    text = f'{start}known-values = "no shift yet"\n"softmax/*/dtype" = "used to widen"\n'
    Path("known.toml").write_text(text, "utf-8", newline=newline)
    outcome = run("check", "mine.py:unshifted", *QUICK, "--known-failures", "known.toml")
    assert outcome.status == 0
    assert "no shift yet" in outcome.out
    assert "'softmax/*/dtype' no longer fails" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check"], "name a target"),
        (["chekc"], "put `check` before"),
        (["mine.py:right"], "put `check` before"),
        (["check", "mine.py"], "name the function too"),
        (["check", "mine.py:rihgt"], "did you mean right?"),
        (["check", "mine.py::right"], "expected file.py:function"),
        (["check", "folder/mine:right"], "expected file.py:function"),
        (["check", "broken.js"], "needs --command"),
        (["check", "broken.c:f"], "library.so:symbol"),
        (["check", "nunpy"], "one of jaxsoftmax"),
        (["check", "missing.py:f"], "there is no file missing.py"),
        (["check", "mine.py:missing"], "no attribute 'missing'"),
        (["check", "mine.py:np"], "must be a function"),
        (["check", "no.such.module:f"], "No module named"),
        (["check", "broken.py:f"], "SyntaxError"),
        (["check", "dies.py:f"], "exited with status 3"),
        (["check", "broken.so:f"], "cannot load broken.so:f"),
        (["check", "broken.onnx"], "cannot load broken.onnx"),
        (["check", "--command", "no-such-program"], "no-such-program"),
        (["check", "--command", f"{sys.executable} missing.py"], "missing.py"),
        (["check", "--command", "'unclosed"], "quotation"),
        (["check", "--command", ""], "empty"),
        (["check", "mine.py:right", "--dtype", "int8"], "invalid choice"),
        (["check", "mine.py:right", "--examples", "0"], "examples must be"),
        (["check", "mine.py:right", "--seed", "-1"], "seed must be"),
        (["check", "mine.py:right", "--timeout", "nan"], "timeout must be"),
        (["check", "mine.py:right", "--only", "speed"], "a check must be one of"),
        (["check", "mine.py:right", "--array", "list", "--axis"], "takes no axis"),
        (["check", "mine.py:right", "--html", "nowhere/r.html"], "no such folder"),
        (["check", "mine.py:right", "--known-failures", "broken.py"], "cannot read known failures"),
        (["check", "numpy", "--array", "torch"], "does not apply"),
        (["check", "scipy", "--op", "sample"], "no check applies"),
        (["check", "mine.py:right", "--dtype", "bfloat16", "--only", "vs-numpy"], "no check could run"),
        (["replay", "missing.json"], "cannot replay"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(run, arguments, cause):
    for name in ("broken.py", "broken.so", "broken.onnx", "broken.js", "broken.c"):
        Path(name).write_text("def (")
    Path("dies.py").write_text("import os; os._exit(3)")
    outcome = run(*arguments)
    assert outcome.status == 2
    (line,) = outcome.err.splitlines()
    assert cause in line


@pytest.mark.parametrize("name", ["my [v2] söft:max.py", "soft.so.py"])
def test_a_python_file_may_have_any_name_and_be_saved_on_windows(run, name):
    Path(name).write_text("\ufeff" + Path("mine.py").read_text(), "utf-8", newline="\r\n")
    assert run("check", f"{name}:unshifted", "--only", "known-values").status == 1
    (file,) = Path("softmax-failures").iterdir()
    assert "no max shift" in run("replay", file, f"{name}:unshifted").out


def test_an_error_in_the_suite_itself_is_no_verdict(run, monkeypatch):
    monkeypatch.setattr("softmax_conformance._reports.terminal.show", lambda *_: 1 / 0)
    outcome = run("check", "mine.py:right", *QUICK)
    assert outcome.status == 2
    assert "ZeroDivisionError" in outcome.err


def test_a_missing_extra_names_its_install_command(run, monkeypatch):
    Path("sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    assert "pip install torch" in run("check", "torch").err


def test_three_lines_of_pytest_give_one_test_per_check(write_module):
    Path("test_mine.py").write_text(
        "from softmax_conformance import conformance_tests\n"
        "from mine import unshifted\n"
        "known = {'offsets': 'no shift yet', 'dtype': 'used to widen'}\n"
        "test_softmax = conformance_tests(unshifted, known_failures=known)\n"
    )
    selection = "known-values or offsets or dtype or nothing-kept"
    done = subprocess.run([sys.executable, "-m", "pytest", "-k", selection], capture_output=True, text=True)
    assert "test_softmax[softmax/float32/known-values]" in done.stdout
    assert "no max shift: exp overflows" in done.stdout
    assert "1 failed, 1 passed, 1 skipped" in done.stdout
    assert "1 xfailed" in done.stdout
    assert "'dtype' no longer fails" in done.stdout
