"""bench/gpu/run, rehearsed at tiny sizes on the emulated GPU."""

import ctypes.util
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import psutil
import pytest
from harness import ROOT, ZRUN, run

sys.path.insert(0, str(ROOT / "bench" / "gpu"))
import machine
from parts import PARTS

# The others repeat these with other settings. ZRUN_TEST_THOROUGHLY runs them all.
SHORT_FORM = {
    "correctness": ["transformers", "resume", "lora", "memory"],
    "ranks": ["three", "killed"],
    "speed": ["zrun_8b_lora", "transformers_8b_lora", "attention"],
    "fast_paths": list(PARTS["fast_paths"].items),
    "sanitizer": ["memcheck"],
    "zero_adamw": ["bf16"],
}


def run_kit(folder, *words, **variables):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return run([ROOT / "bench" / "gpu" / "run", *words, "--report=report.json"], folder, env=environment)


def entries(folder):
    return {entry["item"]: entry for entry in json.loads((folder / "report.json").read_text())["items"]}


def test_the_list_names_each_part_first_and_the_limits_fit_half_an_hour(tmp_path):
    lines = [line.split() for line in run_kit(tmp_path, "--list").stdout.splitlines()]
    assert [words[0] for words in lines] == list(SHORT_FORM)
    seconds = [int(words[2]) for words in lines]
    assert max(seconds) <= 8 * 60
    assert sum(seconds) < 25 * 60


@pytest.mark.parametrize("part", PARTS)
def test_a_part_passes_its_rehearsal(tmp_path, part):
    items = list(PARTS[part].items) if "ZRUN_TEST_THOROUGHLY" in os.environ else SHORT_FORM[part]
    result = run_kit(tmp_path, "--rehearse", part, *items)
    report = entries(tmp_path)
    assert {name: entry.get("log", entry["verdict"]) for name, entry in report.items()} == dict.fromkeys(
        items, "passed"
    )
    assert result.returncode == 0
    if part == "fast_paths":
        assert len(report["head_sizes"]["figures"]["comparisons"]) == 8
        [fold] = report["accumulation"]["figures"]["comparisons"]
        saved = report["accumulation"]["figures"]["saved_ms_per_micro_batch"]
        assert saved == fold["repeats"] * (fold["without_ms"] - fold["with_ms"])
        assert report["offload_optimizer"]["figures"]["losses_error"] == 0
    if part == "speed":
        figures = report["zrun_8b_lora"]["figures"]
        assert {"Matmul", "Attention", "AttentionBackward", "AdamW"} < set(
            figures["seconds_per_step_by_kind"]
        )
        assert len(figures["losses"]) == 5
        rate = report["transformers_8b_lora"]["figures"]
        assert rate["zrun_over_transformers"] == figures["tokens_per_second"] / rate["tokens_per_second"]


def test_a_wrong_kernel_a_crash_and_a_hang_cost_one_item_each(tmp_path):
    planted = tmp_path / "zrun"
    planted.write_text(f"""#!/bin/sh
case $(basename "$PWD") in
  same_bits) export EMULATED_FAULT=mma ;;
  resume) kill -SEGV $PPID; exit ;;
  offload) echo $$ >{tmp_path}/hung; kill -STOP $$ ;;
esac
exec {ZRUN} "$@"
""")
    planted.chmod(0o755)
    (tmp_path / "report.json").write_text(json.dumps({"items": [{"item": "of an earlier part"}]}))
    first = run_kit(tmp_path, "--rehearse", "correctness", "same_bits", "resume", "int8", ZRUN=str(planted))
    seconds = 3 * entries(tmp_path)["int8"]["seconds"]
    items = ["offload", "memory", f"--timeout={seconds}"]
    second = run_kit(tmp_path, "--rehearse", "correctness", *items, ZRUN=str(planted))
    assert (first.returncode, second.returncode) == (1, 1)

    report = entries(tmp_path)
    assert [(name, entry.get("verdict")) for name, entry in report.items()] == [
        ("of an earlier part", None),
        ("same_bits", "failed"),
        ("resume", "failed"),
        ("int8", "passed"),
        ("offload", "failed"),
        ("memory", "passed"),
    ]
    assert "flash attention differs from its reference" in report["same_bits"]["reason"]
    assert report["resume"]["reason"] == "crashed with status -11"
    assert report["offload"]["reason"].startswith("did not end within")
    assert "offloaded.cfg" in report["offload"]["log"]
    hung = int((tmp_path / "hung").read_text())
    assert not psutil.pid_exists(hung) or psutil.Process(hung).status() == psutil.STATUS_ZOMBIE


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has NVIDIA's driver")
def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    result = run_kit(tmp_path, "correctness")
    assert result.returncode == 2
    assert "no GPU" in result.stderr


def test_a_file_that_is_no_report_is_left_alone(tmp_path):
    (tmp_path / "report.json").write_text("my notes")
    result = run_kit(tmp_path, "--rehearse", "ranks")
    assert (result.returncode, (tmp_path / "report.json").read_text()) == (2, "my notes")
    assert "name another --report" in result.stderr


def test_the_libraries_of_pytorch_come_before_those_of_the_toolkit(tmp_path, monkeypatch):
    files = ["nvidia/cu13/lib/libcublasLt.so.13", "nvidia/nccl/lib/libnccl.so.2", "cuda/lib64/libnccl.so.2"]
    for name in [*files, "nvidia/cudnn/lib/libcudnn.so.9"]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    found = [folder for folder in machine.library_folders() if folder.is_relative_to(tmp_path)]
    assert found == [(tmp_path / name).parent for name in files]


def test_a_kit_file_that_is_missing_or_cut_short_is_named(tmp_path):
    file = tmp_path / "programs.tar.xz"
    with pytest.raises(machine.UnusableError, match="is missing; make it with"):
        machine.unpack(file, tmp_path)
    with tarfile.open(file, "w:xz") as packed:
        packed.add(ROOT / "LICENSE", "programs/LICENSE")
    assert (machine.unpack(file, tmp_path) / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    subprocess.run(["truncate", "--size=-1000", file], check=True)
    with pytest.raises(machine.UnusableError, match="is damaged"):
        machine.unpack(file, tmp_path)
