"""An installation, as a user's project and shell see it. `./dev package --check` tries the packages."""

import json
import re
import shutil
import subprocess

import pytest
from harness import MPIRUN, ROOT
from hub_harness import PROGRAMS, REPO, digests

BUILD = PROGRAMS.parent
VERSION = re.search(r"project\(zrun VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
COMMANDS = {
    "zrun": ["train", "plan", "probe", "preview", "evaluate", "generate", "merge", "track", "doctor"],
    "zupload": [],
    "zckpt": ["inspect", "verify", "diff", "export", "pull"],
}


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def cached(name):
    return re.search(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installation")
    output_of(cached("CMAKE_COMMAND"), "--install", BUILD, "--prefix", folder / "first")
    yield (folder / "first").rename(folder / "moved")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def consumer(prefix):
    build, cmake = prefix.parent / "consumer", cached("CMAKE_COMMAND")
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={cached('CMAKE_CXX_COMPILER')}"]
    output_of(
        cmake, "-S", ROOT / "package" / "consumer", "-B", build, "-G", cached("CMAKE_GENERATOR"), *options
    )
    output_of(cmake, "--build", build)
    return build


def test_a_project_trains_and_uploads_with_both_libraries(site, prefix, consumer):
    trace = site.folder / "loaded"
    environment = site.environment | {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(trace)}
    weight = output_of(MPIRUN, "-np", 2, consumer / "trainer", "out", REPO, cwd=site.folder, env=environment)
    assert float(weight) == pytest.approx(0.5, abs=0.01)
    assert site.hub.files(REPO) == digests(site.folder / "out" / "checkpoint-150")
    loaded = "".join(path.read_text() for path in site.folder.glob("loaded.*"))
    assert f"{prefix}/lib/libzrun_mpi.so" in loaded
    assert str(BUILD) not in loaded


def test_the_uploader_needs_nothing_of_training(site, consumer):
    site.write({"config.json": b"{}"})
    commit = site.run(consumer / "uploader", "ckpt", REPO).output
    assert commit.strip() == site.hub.commits(REPO)[0].sha
    assert not re.search(
        "lib(mpi|dnnl|gomp|cuda|yaml|pcre|arrow)", " ".join(needed_by(consumer / "uploader"))
    )


def needed_by(file):
    return [line.split()[0] for line in output_of("ldd", file).splitlines()]


def test_mpi_is_loaded_only_on_need(prefix):
    for file, expected in {"lib/libzrun_mpi.so": True, "lib/libzrun.so": False, "bin/zrun": False}.items():
        assert any(name.startswith("libmpi") for name in needed_by(prefix / file)) == expected


def test_a_process_with_another_mpi_gets_no_second(site, prefix):
    (site.folder / "other.cpp").write_text('extern "C" int PMPI_Init(int*, char***) { return 0; }')
    output_of(cached("CMAKE_CXX_COMPILER"), "-shared", "other.cpp", "-o", "libother.so", cwd=site.folder)
    config = {"base_model": str(ROOT / "examples" / "tiny-llama"), "reinit_weights": True, "max_steps": 1}
    config |= {"datasets": [{"path": str(ROOT / "LICENSE"), "type": "completion"}], "learning_rate": 1e-3}
    (site.folder / "train.cfg").write_text(json.dumps(config | {"output_dir": "out", "sequence_len": 16}))
    rank = ["env", f"LD_PRELOAD={site.folder}/libother.so", prefix / "bin" / "zrun", "train.cfg"]
    result = subprocess.run(
        [MPIRUN, "-np", "2", *rank], cwd=site.folder, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 2
    assert f"this process uses the MPI in {site.folder}/libother.so" in result.stderr


@pytest.mark.parametrize("library", ["libzrun.so", "libzrun_hub.so"])
def test_the_libraries_export_what_the_headers_declare_and_no_more(prefix, library):
    listing = output_of(
        cached("CMAKE_NM"), "--dynamic", "--defined-only", "--demangle", prefix / "lib" / library
    )
    symbols = [
        re.sub(r"^\w+ \w (typeinfo (name )?for |vtable for )?", "", line) for line in listing.splitlines()
    ]
    assert [symbol for symbol in symbols if not symbol.startswith("zrun::")] == []
    headers = "*.h" if library == "libzrun.so" else "upload.h"
    text = "".join(path.read_text() for path in (prefix / "include" / "zrun").glob(headers))
    classes, functions = (re.findall(rule, text, re.M) for rule in (r"^class (\w+) .*{", r"^\w\S* (\w+)\("))
    assert {re.match(r"zrun::(\w+)", symbol)[1] for symbol in symbols} == {"Error", *classes, *functions}


def test_the_headers_include_only_each_other_and_the_standard_library(prefix):
    text = "".join(path.read_text() for path in (prefix / "include" / "zrun").iterdir())
    included = set(re.findall(r"#include (.*)", text))
    assert "<zrun/error.h>" in included
    assert [name for name in included if not re.fullmatch(r"<(\w+|zrun/\w+\.h)>", name)] == []


@pytest.mark.parametrize("program", COMMANDS)
def test_every_command_has_a_version_and_help_with_examples(prefix, program):
    overview = output_of(prefix / "bin" / program, "--help")
    listed = re.findall(r"^  (\w+) ", overview.partition("Commands:")[2].split("\n\n")[0], re.M)
    assert listed == COMMANDS[program]
    for words in [[], *([command] for command in listed)]:
        assert output_of(prefix / "bin" / program, *words, "--version") == f"{program} {VERSION}\n"
        text = output_of(prefix / "bin" / program, *words, "--help")
        name = " ".join([program, *words])
        assert f"Usage: {name}" in text
        assert f"\nExamples:\n  {name} " in text
