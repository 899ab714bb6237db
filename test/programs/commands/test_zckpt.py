"""zckpt inspect, verify, diff and export, on zrun's checkpoints and on DeepSpeed's."""

import json
import resource
import shutil
import signal
import subprocess
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from harness import (
    ROOT,
    TINY_LLAMA,
    ZRUN,
    Job,
    random_rows,
    read_state,
    read_tensors,
    run,
    write_model_config,
    write_rows,
)
from process_cost import cost_of

ZCKPT = str(Path(ZRUN).with_name("zckpt"))
RELEASED = ROOT / "test" / "fixtures" / "checkpoint-v1"
DEEPSPEED = ROOT / "test" / "fixtures" / "deepspeed"
DEEPSPEED_CASES = ["zero1-world5", "zero2-world5-tied", "zero3-world3-frozen"]
MIB = 1 << 20


def zckpt(*words, status=0, **options):
    result = run([ZCKPT, *map(str, words)], options.pop("folder", None), **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def answer(*words, status=0):
    return json.loads(zckpt(*words, "--json", status=status).stdout)


def damaged_files(checkpoint):
    return sorted(damage["file"] for damage in answer("verify", checkpoint, status=1)["damaged"])


def flip(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset % path.stat().st_size)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1 << bit]))


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], name, strict=True)


def make_job(folder, model, **config):
    rows = write_rows(folder / "rows.jsonl", random_rows(12, 100, 8))
    defaults = {"sequence_len": 8, "global_batch_size": 3, "max_steps": 2, "lr_scheduler": "constant"}
    return Job(folder, base_model=model, reinit_weights=True, datasets=[{"path": rows}], **defaults | config)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("job"), TINY_LLAMA, optimizer_state="fp32", save_steps=1)


@pytest.fixture(scope="module")
def checkpoint(job):
    return job.train(2) / "checkpoint-2"


@pytest.fixture(scope="module")
def large_checkpoint(tmp_path_factory):
    """Its embedding alone is 128 MiB in fp32."""
    folder = tmp_path_factory.mktemp("large")
    model = write_model_config(
        folder / "model", vocab_size=1 << 18, hidden_size=128, num_hidden_layers=1, tie_word_embeddings=True
    )
    yield (
        make_job(folder, model, optimizer_state="fp32", max_steps=1, global_batch_size=1).train()
        / "checkpoint-1"
    )
    shutil.rmtree(folder)


@pytest.mark.parametrize("state", ["bf16", "fp32"])
def test_inspect_describes_a_released_checkpoint(state):
    facts = answer("inspect", RELEASED / state)
    weights = read_tensors(RELEASED / state / "model.safetensors")
    expected = {"format": "zrun", "step": 2, "ranks": 3, "zero_stage": 2, "global_batch_size": 3}
    expected |= {"weight_type": "bf16", "optimizer_state": state, "master_weights": state == "fp32"}
    assert facts.items() >= expected.items()
    assert facts["parameters"] == sum(values.size for values in weights.values())
    assert {t["name"]: tuple(t["shape"]) for t in facts["tensors"]} == {
        n: v.shape for n, v in weights.items()
    }
    assert all((RELEASED / state / file["name"]).stat().st_size == file["bytes"] for file in facts["files"])
    assert "stage 2, 3 ranks" in zckpt("inspect", RELEASED / state).stdout
    assert answer("verify", RELEASED / state)["intact"]


@pytest.mark.parametrize("command", ["inspect", "verify", "diff", "export"])
def test_what_is_not_a_checkpoint_is_explained(tmp_path, checkpoint, command):
    rest = {"diff": [checkpoint], "export": [tmp_path / "out", "--format", "hf"]}.get(command, [])
    for path, message in [
        (checkpoint.parent, f"holds 2: checkpoint-1, checkpoint-2; name one, such as {checkpoint}"),
        (checkpoint / "manifest.pb", "is not a folder"),
        (TINY_LLAMA, "has neither a manifest.pb nor DeepSpeed's files"),
        (tmp_path / "\x1b[2J", "does not exist"),
        ("hf://org/repo", "zckpt pull"),
        ("", "empty name"),
    ]:
        result = zckpt(command, path, *rest, status=2)
        assert message in result.stderr
        assert "\x1b" not in result.stderr
        assert result.stdout == ""
    assert list(tmp_path.iterdir()) == []


def test_a_flipped_bit_in_any_file_is_caught_and_the_file_named(tmp_path, checkpoint):
    copy = copy_of(checkpoint, tmp_path)
    assert {"manifest.pb", "tokenizer.json", "trainer_state.json"} < {path.name for path in copy.iterdir()}
    for path in copy.iterdir():
        flips = [(0, 0), (7, 7), (20, 1), (path.stat().st_size // 2, 4), (-1, 7)]
        if path.suffix == ".safetensors":  # The header's padding, and the first value.
            data_start = 8 + int.from_bytes(path.read_bytes()[:8], "little")
            flips += [(data_start - 1, 0), (data_start, 0)]
        if path.name == "manifest.pb":  # The envelope's tags, version and lengths, which no hash covers.
            flips += [(offset, bit) for offset in (0, 1, 2, 3, 4, -34, -33) for bit in range(8)]
        for offset, bit in flips:
            flip(path, offset, bit)
            assert damaged_files(copy) == [path.name], (offset, bit)
            flip(path, offset, bit)
    assert zckpt("verify", copy).stdout == f"{copy} is intact\n"


def test_verify_names_every_damaged_file_once(tmp_path, checkpoint):
    copy = copy_of(checkpoint, tmp_path)
    shards = sorted(copy.glob("*optim_states*"))
    for path in (copy / "model.safetensors", *shards):
        flip(path, 10)
        flip(path, -1)
    (copy / "tokenizer.json").unlink()
    names = [shard.name for shard in shards] + ["model.safetensors", "tokenizer.json"]
    assert damaged_files(copy) == names

    shards[0].unlink()
    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    assert damaged_files(copy) == names
    lines = zckpt("verify", copy, status=1).stdout
    assert f"{shards[0]} is missing" in lines
    assert f"{shards[1]} is truncated" in lines

    flip(copy / "manifest.pb", 100)
    assert "its other files were not checked" in zckpt("verify", copy, status=1).stdout


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[1:]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes() + b" "), "is too long"),
        (lambda path: flip(path, 0), "is damaged between bytes 0 and"),
    ],
)
def test_a_fault_reads_the_same_whether_or_not_the_checkpoint_opens(tmp_path, checkpoint, damage, fault):
    copy = copy_of(checkpoint, tmp_path)
    damage(copy / "config.json")
    (alone,) = answer("verify", copy, status=1)["damaged"]
    assert alone["message"].startswith(f"{copy / 'config.json'} {fault}")
    (copy / "model.safetensors").unlink()
    assert alone in answer("verify", copy, status=1)["damaged"]


def test_diff_sees_through_ranks_and_stages(job, checkpoint):
    other = job.train(3, zero_stage=3, output_dir="other") / "checkpoint-2"
    assert zckpt("diff", checkpoint, other).stdout.startswith("equal")


def test_diff_names_each_tensor_and_field_with_its_largest_difference(checkpoint):
    earlier = checkpoint.with_name("checkpoint-1")
    first, second = (
        read_state(folder)
        | {f"weights.{name}": values for name, values in read_tensors(folder / "model.safetensors").items()}
        for folder in (earlier, checkpoint)
    )
    gaps = {name: np.abs(first[name].astype(float) - second[name]) for name in first}
    differences = answer("diff", earlier, checkpoint, status=1)["differences"]
    assert differences[0] == {"field": "step", "first": 1, "second": 2}
    assert {
        f"{d['field']}.{d['tensor']}": (d["differing"], d["largest_difference"])
        for d in differences
        if "tensor" in d
    } == {name: (np.count_nonzero(gap), gap.max()) for name, gap in gaps.items() if gap.any()}


def test_diff_names_what_two_models_do_not_share(checkpoint):
    lines = zckpt("diff", RELEASED / "bf16", checkpoint, status=1).stdout
    assert "model.norm.weight: shapes [24] and [" in lines
    assert f"model.layers.1.mlp.up_proj.weight: only in {checkpoint}" in lines


def with_last_value(checkpoint, folder, value):
    """A copy in which a shard ends in `value`, with its hashes made to match."""
    copy = shutil.copytree(checkpoint, folder)
    shard = copy / "fp32_zero_pp_rank_1_optim_states.safetensors"
    old = shard.read_bytes()
    new = old[:-4] + np.float32(value).tobytes()
    shard.write_bytes(new)
    header = json.loads(old[8 : 8 + int.from_bytes(old[:8], "little")])
    begin, end = max(entry["data_offsets"] for entry in header.values() if "data_offsets" in entry)
    envelope = (copy / "manifest.pb").read_bytes()
    body = envelope[5:-34].replace(sha256(old[begin - end :]).digest(), sha256(new[begin - end :]).digest())
    (copy / "manifest.pb").write_bytes(envelope[:5] + body + envelope[-34:-32] + sha256(body).digest())
    return copy


def test_a_nan_equals_a_nan_and_nothing_else(tmp_path):
    nan = with_last_value(RELEASED / "fp32", tmp_path / "nan", np.nan)
    assert answer("diff", nan, with_last_value(RELEASED / "fp32", tmp_path / "negative", -np.nan))["equal"]
    for other in (RELEASED / "fp32", with_last_value(RELEASED / "fp32", tmp_path / "infinite", np.inf)):
        (difference,) = answer("diff", nan, other, status=1)["differences"]
        assert difference.items() >= {"differing": 1, "not_finite": 1, "largest_difference": 0}.items()


def test_damaged_values_are_neither_compared_nor_exported(tmp_path, checkpoint):
    copy = copy_of(checkpoint, tmp_path)
    shard = next(copy.glob("*rank_1*"))
    flip(shard, -1)
    assert str(shard) in zckpt("diff", checkpoint, copy, status=2).stderr
    for kind in ("state", "deepspeed"):
        assert str(shard) in zckpt("export", copy, tmp_path / "out", "--format", kind, status=2).stderr
    assert list(tmp_path.iterdir()) == [copy]


@pytest.mark.parametrize("state", ["bf16", "fp32"])
def test_the_state_export_holds_the_most_precise_weights_and_both_moments(tmp_path, state):
    zckpt("export", RELEASED / state, tmp_path / "new" / "out", "--format", "state")
    saved = read_state(RELEASED / state)
    expected = {}
    for name, weights in read_tensors(RELEASED / state / "model.safetensors").items():
        expected[name] = saved.get(f"master.{name}", weights).reshape(weights.shape)
        for field in ("exp_avg", "exp_avg_sq"):
            expected[f"{field}.{name}"] = saved[f"{field}.{name}"].reshape(weights.shape)
    assert_same_tensors(read_tensors(tmp_path / "new" / "out" / "state.safetensors"), expected)


def test_the_hf_export_is_the_model_that_the_run_saved(tmp_path, checkpoint):
    zckpt("export", checkpoint, ".", "--format", "hf", folder=tmp_path)
    final = {path.name: path.read_bytes() for path in checkpoint.parent.glob("[!.]*.*")}
    exported = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert exported == final | {"trainer_state.json": (checkpoint / "trainer_state.json").read_bytes()}


def test_the_fp32_export_holds_the_master_weights(tmp_path):
    zckpt("export", RELEASED / "fp32", f"{tmp_path}/out/", "--format", "hf", "--dtype", "fp32")
    masters = {name: values for name, values in read_state(RELEASED / "fp32").items() if "master." in name}
    exported = read_tensors(tmp_path / "out" / "model.safetensors")
    assert_same_tensors({f"master.{name}": values.ravel() for name, values in exported.items()}, masters)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "float32"


def test_a_released_checkpoint_of_weights_alone_opens_but_has_no_state(tmp_path):
    saved = RELEASED.with_name("checkpoint-v1-weights")
    assert answer("verify", saved)["intact"]
    assert "bf16 weights, no moments" in zckpt("inspect", saved).stdout
    zckpt("export", saved, tmp_path / "hf", "--format", "hf")
    exported = read_tensors(tmp_path / "hf" / "model.safetensors")
    np.testing.assert_equal(exported, read_tensors(saved / "model.safetensors"))
    refusal = zckpt("export", saved, tmp_path / "state", "--format", "state", status=2)
    assert "saved with save_only_model" in refusal.stderr


def test_a_changed_tokenizer_is_exported_only_on_request(tmp_path, checkpoint):
    copy = copy_of(checkpoint, tmp_path)
    (copy / "tokenizer_config.json").write_text("{}")
    export = ["export", copy, tmp_path / "out", "--format", "hf"]
    assert "tokenizer_config.json has changed since it was saved" in zckpt(*export, status=2).stderr
    zckpt(*export, "--model", copy)
    assert (tmp_path / "out" / "tokenizer_config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("state", "options", "ranks", "stage"),
    [("bf16", [], 3, 2), ("fp32", ["--ranks", 5, "--stage", 3], 5, 3), ("fp32", ["--stage", 1], 3, 1)],
)
def test_the_deepspeed_export_equals_its_source(tmp_path, state, options, ranks, stage):
    zckpt("export", RELEASED / state, tmp_path, "--format", "deepspeed", *options)
    facts = answer("inspect", tmp_path)
    assert (facts["format"], facts["ranks"], facts["zero_stage"]) == ("deepspeed", ranks, stage)
    assert (tmp_path / "config.json").read_bytes() == (RELEASED / state / "config.json").read_bytes()
    assert answer("diff", RELEASED / state, tmp_path)["equal"]


def test_stage_0_is_exported_as_stage_1_and_fp32_weights_stay_fp32(tmp_path, job):
    source = job.train(zero_stage=0, bf16=False, output_dir="plain") / "checkpoint-2"
    zckpt("export", source, tmp_path, "--format", "deepspeed")
    facts = answer("inspect", tmp_path)
    assert (facts["zero_stage"], facts["weight_type"]) == (1, "fp32")
    assert (tmp_path / "tokenizer.json").exists()
    assert answer("diff", tmp_path, source)["equal"]


@pytest.mark.parametrize("case", DEEPSPEED_CASES)
def test_every_command_reads_deepspeeds_folders(tmp_path, case):
    source = DEEPSPEED / case
    assert answer("inspect", source)["zero_stage"] == int(case[4])
    assert answer("verify", source)["intact"]
    assert answer("diff", source, source / "global_step3")["equal"]
    zckpt("export", source, tmp_path / "hf", "--format", "hf", "--dtype", "fp32")
    expected = read_tensors(source / "expected_fp32.safetensors")
    if "tied" in case:
        del expected["lm_head.weight"]
    assert_same_tensors(read_tensors(tmp_path / "hf" / "model.safetensors"), expected)

    copy = copy_of(source, tmp_path)
    shards = sorted(copy.glob("*/*optim_states.pt"))[:2]
    for shard in shards:
        flip(shard, shard.stat().st_size // 2)
    assert damaged_files(copy) == [f"global_step3/{shard.name}" for shard in shards]
    assert shards[0].name in zckpt("export", copy, tmp_path / "out", "--format", "hf", status=2).stderr


def test_a_deepspeed_folder_without_a_config_takes_one_from_the_model(tmp_path):
    source = DEEPSPEED / "zero1-world5"
    copy = copy_of(source, tmp_path)
    (copy / "config.json").unlink()
    assert "--model DIR" in zckpt("export", copy, tmp_path / "bare", "--format", "hf").stderr
    assert zckpt("export", copy, tmp_path / "out", "--format", "hf", "--model", source).stderr == ""
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--format is required; see zckpt export --help"),
        (["--format", "onnx"], "onnx"),
        (["--format", "hf", "--ranks", 2], "--ranks does not apply to --format hf"),
        (["--format", "state", "--dtype", "bf16"], "--dtype does not apply"),
        (["--format", "deepspeed", "--ranks", 0], "--ranks"),
        (["--format", "deepspeed", "--stage", 0], "--stage"),
        (["--format", "hf", "--model", "nowhere"], "has no config.json"),
    ],
)
def test_a_wrong_export_command_writes_nothing(tmp_path, options, message):
    assert message in zckpt("export", RELEASED / "bf16", tmp_path / "out", *options, status=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for target, message in [(tmp_path, "it holds 'notes'"), (tmp_path / "notes", "is not a folder")]:
        assert message in zckpt("export", RELEASED / "bf16", target, "--format", "hf", status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("kind", ["hf", "state", "deepspeed"])
def test_a_failed_write_leaves_nothing(tmp_path, kind):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    export = ["export", RELEASED / "fp32", tmp_path / "out", "--format", kind]
    assert "cannot write" in zckpt(*export, status=1, preexec_fn=limit_files).stderr
    assert list(tmp_path.iterdir()) == []


def test_an_export_that_cannot_fit_is_refused_before_it_writes(tmp_path):
    on_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k none "$0" && "$@"', tmp_path]
    if run([*on_small_disk, "true"], None).returncode != 0:
        pytest.skip("cannot mount a small file system")
    result = run([*on_small_disk, ZCKPT, "export", RELEASED / "fp32", tmp_path, "--format", "state"], None)
    assert result.returncode == 1
    assert "needs 128.0 KiB" in result.stderr
    assert "has 60.0 KiB free" in result.stderr  # The claim takes a page.


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_export_leaves_no_result_and_can_be_run_again(tmp_path, large_checkpoint, stop):
    export = ["export", large_checkpoint, tmp_path / "out", "--format", "state"]
    with subprocess.Popen([ZCKPT, *export]) as process:
        while not any(tmp_path.glob(".*/state.safetensors")):
            assert process.poll() is None
        process.send_signal(signal.SIGSTOP)
        try:
            assert "another export is writing" in zckpt(*export, status=2).stderr
        finally:
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
    assert process.returncode == {signal.SIGINT: 130, signal.SIGKILL: -9}[stop]
    assert not (tmp_path / "out").exists()
    zckpt("export", RELEASED / "bf16", tmp_path / "out", "--format", "hf")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert not (tmp_path / "out" / "state.safetensors").exists()


def test_memory_stays_far_below_the_size_of_one_tensor(tmp_path, large_checkpoint):
    assert answer("inspect", large_checkpoint)["bytes"] > 440 * MIB
    converted = tmp_path / "deepspeed"
    commands = [
        ["verify", large_checkpoint],
        ["export", large_checkpoint, converted, "--format", "deepspeed", "--ranks", "3"],
        ["verify", converted],
        ["diff", large_checkpoint, converted],
        ["export", converted, tmp_path / "hf", "--format", "hf"],
        ["export", large_checkpoint, tmp_path / "state", "--format", "state"],
    ]
    peaks = [cost_of([ZCKPT, *command], timeout_s=300).peak_bytes for command in commands]
    shutil.rmtree(tmp_path)
    assert max(peaks) < 80 * MIB, peaks
