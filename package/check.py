"""Installs zrun in each way that docs/installing.md describes, and uses it.

  archive        trains on 5 ranks from Parquet, uploads over HTTPS without the system's certificates, and
                 builds package/consumer with the system's compiler
  wheel          uploads, and runs examples/torch_loop.py under mpirun and torchrun with PyPI's PyTorch
  uploader       builds zupload and zrun::hub alone, with only their documented packages
  fetch_content  builds package/consumer from a git URL, and checks that no flag of zrun's leaks into it
  pip_git        installs with pip from a git URL, and runs examples/torch_loop.py

The last three routes each build zrun again, from the last commit and not from the working tree.
"""

import argparse
import contextlib
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from sandbox import ROOT, Shell
from testhub import Hub, Settings

REPO = "org/model"
PROSE_TO_PARQUET = (
    "import pyarrow, pyarrow.parquet; "
    "pyarrow.parquet.write_table(pyarrow.table({'text': [open('prose').read()]}), 'rows.parquet')"
)
# The archive's mpirun has these built in.
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def require(holds: object, promise: str) -> None:
    if not holds:
        raise SystemExit(f"package: this check failed: {promise}")


def documented_packages(environment: str) -> list[str]:
    text = (ROOT / "docs" / "installing.md").read_text().replace("\\\n", " ")
    [packages] = re.findall(rf"^conda create -n {environment} -c conda-forge (.*)", text, re.MULTILINE)
    return shlex.split(packages)


def tested_version(package: str) -> str:
    pins = tomllib.loads((ROOT / "pixi.toml").read_text())["feature"]["checks"]["dependencies"]
    return str(pins[package])


@contextlib.contextmanager
def expecting_upload(shell: Shell, source: str, settings: Settings | None = None) -> Iterator[Shell]:
    """A shell that knows only a test hub, to which it must have sent the folder `source` by the end."""
    with tempfile.TemporaryDirectory() as scratch, Hub(scratch, settings) as hub:
        local = {name: "" for name in shell.variables if re.search("proxy|SSL_CERT|CA_BUNDLE", name, re.I)}
        yield shell.with_variables(**local, HF_ENDPOINT=hub.url, HF_TOKEN=hub.token, XDG_STATE_HOME=scratch)
        files = {file.name: file.read_bytes() for file in (shell.folder / source).iterdir()}
        expected = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        require(expected and hub.files(REPO) == expected, f"the hub holds {source}")


def upload_without_system_certificates(shell: Shell, bundled: Path, source: str, *command: str) -> None:
    """Uploads over HTTPS to a hub whose certificate is only in the package's own CA bundle."""
    tls = shell.folder / "certificate.pem", shell.folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", tls[0], "-keyout", tls[1]], check=True, capture_output=True)
    bundled.write_text(bundled.read_text() + tls[0].read_text())
    for folder in filter(Path.exists, map(Path, ("/etc/ssl", "/etc/pki"))):
        shell = shell.hiding(folder)
    with expecting_upload(shell, source, Settings(tls=tls)) as connected:
        connected.run(*command)


def use_consumer(shell: Shell, build: str, launcher: list[str] | None) -> None:
    with expecting_upload(shell, "consumer") as connected:
        connected.run(f"{build}/uploader", "consumer", REPO)
    if launcher:
        with expecting_upload(shell, f"{build}/out/checkpoint-150") as connected:
            weight = connected.run(*launcher, "-np", "5", f"{build}/trainer", f"{build}/out", REPO)
        require(abs(float(weight) - 2) < 0.01, "5 ranks find the mean of their numbers")


def run_torch_loop(shell: Shell, mpirun: list[str]) -> None:
    shutil.copy(ROOT / "examples" / "torch_loop.py", shell.folder)
    log = shell.run(*mpirun, "-np", "2", "python", "torch_loop.py", "out", "--steps", "10")
    torchrun = ["torchrun", "--nproc-per-node", "3", "--master-addr", "127.0.0.1"]
    log += shell.run(*torchrun, "torch_loop.py", "out", "--steps", "20")
    steps = re.findall(r"^step (\d+) loss (\S+)", log, re.MULTILINE)
    require(
        [int(step) for step, _ in steps] == list(range(1, 21)), "torchrun resumes from mpirun's checkpoint"
    )
    require(float(steps[-1][1]) < 0.8 * float(steps[0][1]), "the loss falls")


class Checks:
    def __init__(self, scratch: Path, python: Path | None) -> None:
        self.scratch = scratch
        self.python = python

    def start(self, name: str) -> Shell:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        shutil.copytree(ROOT / "package" / "consumer", self.scratch / name / "consumer")
        return Shell.bare(self.scratch / name)

    def with_prerequisites(self, shell: Shell, environment: str = "zrun") -> Shell:
        return shell.with_packages(self.scratch / f"conda-{environment}", documented_packages(environment))

    @cached_property
    def git_url(self) -> str:
        repository = self.scratch / "zrun.git"
        shutil.rmtree(repository, ignore_errors=True)
        subprocess.run(["git", "init", "--quiet", "--bare", "--initial-branch=main", repository], check=True)
        subprocess.run(["git", "-C", ROOT, "push", "--quiet", repository, "HEAD:refs/heads/main"], check=True)
        return repository.as_uri()

    def archive(self, shell: Shell) -> None:
        [archive] = (ROOT / "dist").glob("*.tar.gz")
        top = shell.folder / "unpacked"
        top.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", top, "--strip-components=1"], check=True)
        shell = shell.with_programs(top / "bin")

        shutil.copytree(ROOT / "examples" / "tiny-llama", shell.folder / "model")
        shutil.copy(ROOT / "LICENSE", shell.folder / "prose")
        shell.with_packages(self.scratch / "conda-arrow", ["pyarrow"]).run("python", "-c", PROSE_TO_PARQUET)
        config = {"base_model": "model", "reinit_weights": True, "output_dir": "out", "learning_rate": 3e-3}
        config |= {"max_steps": 20, "save_steps": 10, "logging_steps": 1, "sequence_len": 64}
        config |= {"datasets": [{"path": "rows.parquet", "type": "completion"}], "micro_batch_size": 1}
        (shell.folder / "train.cfg").write_text(json.dumps(config))
        shell.run("mpirun", "-np", "5", "zrun", "train.cfg")
        history = json.loads((shell.folder / "out" / "trainer_state.json").read_text())["log_history"]
        losses = [entry["loss"] for entry in history if "loss" in entry]
        require(losses[-1] < 0.9 * losses[0], "the loss falls")
        checkpoint = "out/checkpoint-10"
        require(len(list((shell.folder / checkpoint).glob("*_optim_states.*"))) == 5, "5 ranks have saved")
        shell.run("zckpt", "verify", checkpoint)
        upload_without_system_certificates(
            shell, top / "lib/cacert.pem", checkpoint, "zupload", checkpoint, REPO
        )

        # The system's compiler if there is one: it is older than ours, and sees none of our dependencies.
        has_compiler = shutil.which("c++", path=shell.variables["PATH"])
        tools = ["cmake", "ninja"] if has_compiler else ["cmake", "ninja", "cxx-compiler"]
        builder = shell.with_packages(self.scratch / "conda-cmake", tools)
        builder.run("cmake", "-G", "Ninja", "-S", "consumer", "-B", "build", f"-DCMAKE_PREFIX_PATH={top}")
        builder.run("cmake", "--build", "build")
        use_consumer(shell, "build", ["mpirun"])

    def wheel(self, shell: Shell) -> None:
        [wheel] = (Path(shutil.copy(file, shell.folder)) for file in (ROOT / "dist").glob("*.whl"))
        if self.python:
            shell.run(self.python, "-m", "venv", "venv")
        else:
            shell.with_packages(self.scratch / "conda-python", ["python=3.12"]).run(
                "python", "-m", "venv", "venv"
            )
        shell = shell.with_programs(shell.folder / "venv" / "bin")
        peers = [f"torch=={tested_version('pytorch-cpu')}", f"transformers=={tested_version('transformers')}"]
        shell.run("pip", "install", "--no-compile", wheel.name, *peers)

        script = f"import zrun; zrun.upload('consumer', '{REPO}')"
        [certificates] = shell.folder.glob("venv/lib/*/site-packages/zrun/cacert.pem")
        upload_without_system_certificates(shell, certificates, "consumer", "python", "-c", script)
        # An MPI that is on no search path of this Python.
        prefix = shell.with_packages(self.scratch / "conda-mpi", ["openmpi=5"]).variables["CONDA_PREFIX"]
        run_torch_loop(shell, [f"{prefix}/bin/mpirun", *MPIRUN[1:]])

    def pip_git(self, shell: Shell) -> None:
        peers = [f"{name}={tested_version(name)}" for name in ("pytorch-cpu", "transformers")]
        shell = shell.with_packages(shell.folder / "conda", [*documented_packages("zrun"), *peers])
        shell.run("pip", "install", f"git+{self.git_url}")
        run_torch_loop(shell, MPIRUN)

    def fetch_content(self, shell: Shell) -> None:
        shell = self.with_prerequisites(shell)
        options = [f"-DZRUN_GIT={self.git_url}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
        shell.run("cmake", "-G", "Ninja", "-S", "consumer", "-B", "build", *options)
        build = shell.folder / "build"
        require(
            "CMAKE_BUILD_TYPE:STRING=\n" in (build / "CMakeCache.txt").read_text(), "no build type is forced"
        )
        for entry in json.loads((build / "compile_commands.json").read_text()):
            is_ours, name = "/_deps/" in entry["file"], entry["file"]
            require(not is_ours or " -O3 " in entry["command"], f"{name} is optimised")
            require(
                is_ours or not re.search(" -[DOWf](?!modul|deps)", entry["command"]),
                f"{name} keeps its flags",
            )
        shell.run("cmake", "--build", "build")
        shell.run("cmake", "--install", "build", "--prefix", "installed")
        require(not (shell.folder / "installed").exists(), "the project installs nothing of zrun")
        require(not list(build.glob("_deps/zrun-build/bin/*")), "zrun's programs are not built")
        use_consumer(shell, "build", MPIRUN)

    def uploader(self, shell: Shell) -> None:
        shell = self.with_prerequisites(shell, "zupload")
        shell.run("git", "clone", self.git_url, "zrun")
        shell.run("cmake", "-G", "Ninja", "-S", "zrun", "-B", "alone", "-DZRUN_UPLOADER_ONLY=ON")
        cache = (shell.folder / "alone" / "CMakeCache.txt").read_text()
        require(
            not re.search(r"^(MPI_|dnnl|CMAKE_CUDA|yaml|pcre2|Parquet)", cache, re.M),
            "CMake looks for no dependency of training",
        )
        shell.run("cmake", "--build", "alone")
        shell.run("cmake", "--install", "alone", "--prefix", "installed")
        shutil.rmtree(shell.folder / "alone")
        with expecting_upload(shell, "consumer") as connected:
            connected.run("installed/bin/zupload", "consumer", REPO)
        prefix = f"-DCMAKE_PREFIX_PATH={shell.folder / 'installed'}"
        shell.run("cmake", "-G", "Ninja", "-S", "consumer", "-B", "build", prefix)
        shell.run("cmake", "--build", "build")
        use_consumer(shell, "build", None)


def main() -> None:
    routes = ["archive", "wheel", "uploader", "fetch_content", "pip_git"]
    parser = argparse.ArgumentParser(
        prog="./dev package --check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("routes", nargs="*", choices=routes, help="by default, all")
    parser.add_argument("--python", type=Path, help="the Python for the wheel, if not conda-forge's")
    parser.add_argument("--folder", type=Path, help="work here, and keep it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        checks = Checks((arguments.folder or Path(temporary)).resolve(), arguments.python)
        for route in arguments.routes or routes:
            print(f"package: checking {route}", flush=True)
            started = time.monotonic()
            getattr(checks, route)(checks.start(route))
            print(f"package: {route} works ({time.monotonic() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
