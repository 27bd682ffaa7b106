"""The command's arguments."""

import argparse
from pathlib import Path
from typing import NoReturn

from ._case import OPS
from ._errors import UsageError
from ._formats import DTYPES
from ._reports import FILE_FORMATS
from ._run.options import Options
from ._targets.arrays import ARRAY_KINDS
from ._targets.loading import TARGET_FORMS
from ._tolerance import LEVELS

DEFAULT = "(default: %(default)s)"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="softmax-conformance",
        description="Judges a softmax against a high-precision oracle. With no command, compares the"
        " softmax of jaxsoftmax, reference Python, NumPy and TensorFlow, and takes the options of `check`.",
        epilog="Exit status: 0 conforms, 1 does not, 2 could not run.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check = commands.add_parser("check", help="check one or more targets")
    check.set_defaults(action="check")
    _add_check_arguments(check)
    again = commands.add_parser("replay", help="run a stored failure again")
    again.set_defaults(action="replay")
    again.add_argument("file", type=Path, metavar="FAILURE_FILE")
    again.add_argument(
        "target", nargs="?", metavar="TARGET", help="needed unless the file names a built-in one"
    )
    _add_calling_arguments(again)

    if argv[:1] in (["check"], ["replay"]):  # which lets options come between targets
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    if argv[:1] in (["-h"], ["--help"]):
        parser.parse_args(argv)  # prints the help and exits
    return check.parse_intermixed_args(argv, argparse.Namespace(action="compare"))


def _add_calling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--command", help="a program that answers JSON lines, such as 'node softmax.js'")
    add("--array", choices=ARRAY_KINDS, help="what a Python function takes (default: numpy)")
    add("--axis", action="store_true", help="pass axis=, and check inner and joint axes")
    add("--autodiff", action="store_true", help="check gradients too, by the framework's autodiff")
    add("--timeout", type=float, default=Options.timeout, metavar="SECONDS", help=f"for one call {DEFAULT}")


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="*", metavar="TARGET", help=TARGET_FORMS)
    add("--op", choices=OPS, help="default: softmax, or all that a built-in has")
    add("--dtype", choices=DTYPES, help="default: float32, or all that a built-in has")
    _add_calling_arguments(parser)
    add("--level", choices=LEVELS, default=Options.level, help=f"how tight the bounds are {DEFAULT}")
    add("--seed", type=int, default=Options.seed, metavar="N", help=f"picks the inputs {DEFAULT}")
    add("--examples", type=int, default=Options.examples, metavar="N", help=f"per random check {DEFAULT}")
    add("--only", action="append", default=[], metavar="CHECK", help="run just this check; may be repeated")
    add("--fail-fast", action="store_true", help="stop at the first failure")
    add("--known-failures", type=Path, metavar="FILE", help='TOML lines of "op/dtype/check" = "reason"')
    add("--failures-dir", default="softmax-failures", metavar="DIR", help=f"for replay files {DEFAULT}")
    for name in FILE_FORMATS:
        add(f"--{name}", type=Path, metavar="FILE", help="write this report too")
