"""The `vecexec` command, with its subcommands `demo`, `bench` and `check`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium

from vecexec.cli import bench, demo
from vecexec.errors import VecExecError
from vecexec.testing import check_env

_ENV_HELP = "a Gymnasium id, or module:factory"


def _workers(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number or auto, got {text!r}")
    return text if text == "auto" else int(text)


def _resolve(text: str) -> Any:
    """Return the factory or the Gymnasium id that a command-line argument names.

    In `module:name`, the name is an attribute of the module, or else an id that the module
    registers. Text without a colon is an id.
    """
    module, _, name = text.rpartition(":")
    if not module:
        return text
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name, text)
    except ImportError as error:
        raise ValueError(f"cannot import {module!r}: {error}") from error
    if found is text and "-v" not in name and name not in gymnasium.registry:
        raise ValueError(f"{module} has no attribute {name!r}, and registers no such id")
    return found


def _check(env: Any) -> int:
    findings = check_env(env)
    print("\n".join(map(str, findings)) or "No problems found.")
    return 1 if findings else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vecexec")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("demo", help="sample a meta-batch and report its returns")
    command.add_argument("--env", metavar="ID", help=f"{_ENV_HELP} (default: {demo.DEFAULT})")
    command.add_argument("--workers", type=_workers, default="auto", help="a number, or auto")
    command.add_argument("--out", metavar="FILE", help="save the paths there")
    command.set_defaults(run=demo.run)
    command = commands.add_parser("bench", help="time an env and recommend settings")
    command.add_argument("env", metavar="ENV", help=_ENV_HELP)
    command.add_argument("--num-envs", type=int, nargs="+", default=[8, 16, 64], metavar="N")
    command.add_argument("--rounds", type=int, default=7, help="interleaved rounds of 0.1 s each")
    command.add_argument("--no-peers", dest="peers", action="store_false", help="time only vecexec")
    command.set_defaults(run=bench.run)
    command = commands.add_parser("check", help="find what would break the guarantees in an env")
    command.add_argument("env", metavar="ENV", help=_ENV_HELP)
    command.set_defaults(run=_check)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `vecexec` command.

    Args:
        argv: The arguments, without the program's name. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 if `check` found problems, 2 after an error, and 130
        after Ctrl-C.
    """
    arguments = vars(_parser().parse_args(argv))
    command, run = arguments.pop("command"), arguments.pop("run")
    try:
        arguments["env"] = arguments["env"] and _resolve(arguments["env"])
        return int(run(**arguments) or 0)
    except (VecExecError, ValueError, TypeError, OSError, gymnasium.error.Error) as error:
        print(f"vecexec {command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
