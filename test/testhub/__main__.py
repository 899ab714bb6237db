"""Runs a command against a hub of its own, or serves until Ctrl-C."""

import argparse
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Literal, get_args, get_origin

from .hub import Hub
from .server import HOST
from .settings import Settings


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "1")


def integer(text: str) -> int:
    """Also takes 16e6."""
    return int(float(text))


def option_for(annotation: object) -> dict[str, Any]:
    if get_origin(annotation) is Literal:
        return {"choices": get_args(annotation)}
    kind = (get_args(annotation) or [annotation])[0]
    if get_origin(kind) is tuple:
        return {"nargs": 2, "metavar": ("CERTIFICATE", "KEY")}
    if kind is str:
        return {"metavar": "TEXT"}
    parsers: dict[object, Callable[[str], object]] = {bool: boolean, int: integer, float: float}
    return {"type": parsers[kind], "metavar": "true|false" if kind is bool else "NUMBER"}


def parse_options(arguments: list[str]) -> tuple[str | None, Settings]:
    parser = argparse.ArgumentParser(
        prog="python -m testhub",
        usage="%(prog)s [--folder DIR] [--SETTING VALUE ...] [-- COMMAND...]",
        description=__doc__,
    )
    parser.add_argument("--folder", metavar="DIR", help="where to keep the data; default: a temporary folder")
    for setting in dataclasses.fields(Settings):
        names = dict.fromkeys([f"--{setting.name.replace('_', '-')}", f"--{setting.name}"])
        option = option_for(setting.type)
        parser.add_argument(*names, default=setting.default, help="default: %(default)s", **option)
    options = vars(parser.parse_args(arguments))
    return options.pop("folder"), Settings(**options)


def run(hub: Hub, command: list[str]) -> int:
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.token}
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    environment["NO_PROXY"] = environment["no_proxy"] = ",".join(filter(None, [exempt, HOST, "localhost"]))
    # The terminal sends Ctrl-C to the command too, which may still need the hub while it winds down.
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        print(f"testhub: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
    return status if status >= 0 else 128 - status


def serve(hub: Hub) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        print(f"export HF_ENDPOINT={hub.url}\nexport HF_TOKEN={hub.token}", flush=True)
        while True:
            signal.pause()
    return 0


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def report(hub: Hub) -> None:
    for repo in hub.repos():
        head, paths = repo.at("main"), hub.files(repo.name, repo_type=repo.type)
        size = sum(head.tree[path].content.size for path in paths)
        facts = [counted(len(paths), "file"), counted(size, "byte"), counted(len(head.history()), "commit")]
        if other_refs := [ref for ref in repo.refs if ref != "main"]:
            facts[-1] += f" on main; also {', '.join(other_refs)}"
        print(f"testhub: {repo.web_path[1:]} holds {', '.join(facts)}", file=sys.stderr)
    for violation in hub.violations:
        print(f"testhub: protocol violation: {violation}", file=sys.stderr)


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    folder, settings = parse_options(arguments[:split])
    command = arguments[split + 1 :]
    with ExitStack() as stack:
        folder = folder or stack.enter_context(tempfile.TemporaryDirectory(prefix="testhub-"))
        hub = stack.enter_context(Hub(folder, settings))
        status = run(hub, command) if command else serve(hub)
        report(hub)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
