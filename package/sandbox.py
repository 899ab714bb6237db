"""Runs commands as on a user's machine: in new environments, and with the checkout hidden."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Variables that may be needed to reach the package registries. No other variable is passed on.
INHERITED = re.compile(r"HOME|PIP_\w+|\w+_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE|CMAKE_BUILD_PARALLEL_LEVEL", re.I)
HIDING = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'


def run_quietly(
    *command: str | Path, folder: Path | None = None, variables: dict[str, str] | None = None
) -> str:
    """Returns standard output, or ends the check."""
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(
            f"{result.stdout}{result.stderr}\npackage: the command exited with {result.returncode}"
        )
    return result.stdout


@dataclass(frozen=True)
class Shell:
    folder: Path
    variables: dict[str, str]
    hidden: tuple[Path, ...] = (ROOT,)

    @staticmethod
    def bare(folder: Path) -> "Shell":
        inherited = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)}
        return Shell(folder, inherited | {"PATH": "/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""})

    def with_variables(self, **variables: str) -> "Shell":
        return replace(self, variables=self.variables | variables)

    def with_programs(self, folder: Path) -> "Shell":
        return self.with_variables(PATH=f"{folder}:{self.variables['PATH']}")

    def hiding(self, folder: Path) -> "Shell":
        return replace(self, hidden=(*self.hidden, folder))

    def with_packages(self, prefix: Path, packages: list[str]) -> "Shell":
        """As after `conda create` and `conda activate`."""
        pixi = os.environ["PIXI"]
        if not prefix.exists():
            run_quietly(pixi, "init", "--channel", "conda-forge", prefix)
        manifest = ["--manifest-path", str(prefix / "pixi.toml")]
        run_quietly(pixi, "add", *manifest, *packages)
        hook = run_quietly(pixi, "shell-hook", "--json", *manifest, variables=self.variables)
        return self.with_variables(**json.loads(hook)["environment_variables"])

    def run(self, *command: str | Path) -> str:
        print("  $", shlex.join(map(str, command)), flush=True)
        namespace = ["unshare", "--mount", "--map-root-user", "sh", "-c", HIDING, "sh"]
        return run_quietly(
            *namespace, *self.hidden, "--", *command, folder=self.folder, variables=self.variables
        )
