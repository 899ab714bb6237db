"""zrun itself through the CUDA and NCCL code, on emulated GPUs whose streams run in adversarial orders."""

import os

import pytest
from golden import CASES, Golden
from harness import (
    MODELS,
    MPIRUN,
    Job,
    logged,
    random_rows,
    read_state,
    relative_error,
    run,
    write_model_config,
    write_rows,
)

# For each model: the stages that always run, and the order in which the emulator runs the streams in each
# of the stages 0 to 3. A number is the seed of a random order.
GOLDEN_RUNS = {
    "llama": ([0, 2], ["first-stream", "last-stream", "newest", "oldest"]),
    "llama-tied": ([1, 3], ["oldest", "last-stream", "7", "first-stream"]),
    "qwen2": ([2], ["7", "oldest", "last-stream", "newest"]),
    "qwen3": ([3], ["newest", "7", "first-stream", "oldest"]),
    "mistral": ([3], ["last-stream", "newest", "oldest", "7"]),
    "olmo2": ([2], ["oldest", "first-stream", "newest", "last-stream"]),
}


@pytest.fixture(autouse=True)
def five_gpus(monkeypatch):
    monkeypatch.setenv("EMULATED_GPUS", "5")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def fingerprint(output):
    [checkpoint] = output.glob(f"checkpoint-{len(logged(output, 'loss'))}")
    return {
        "weights": (output / "model.safetensors").read_bytes(),
        "state": {name: values.tobytes() for name, values in read_state(checkpoint).items()},
        **{key: logged(output, key) for key in ("loss", "grad_norm", "eval_loss")},
    }


def differences(got, want):
    return [key for key in want if got[key] != want[key]]


@pytest.mark.parametrize("case", CASES)
def test_a_golden_model_on_five_ranks(tmp_path, monkeypatch, case):
    """ZRUN_TEST_THOROUGHLY runs every stage, and the whole training curve."""
    thorough = "ZRUN_TEST_THOROUGHLY" in os.environ
    updates = 10 if thorough else 3
    stages, orders = GOLDEN_RUNS[case]
    golden = Golden(tmp_path, case)
    want = fingerprint(golden.check(1, updates, device="cuda", output_dir="alone"))
    for stage in range(4) if thorough else stages:
        order = orders[stage]
        monkeypatch.setenv("EMULATED_ORDER", order)
        output = golden.check(5, updates, device="cuda", zero_stage=stage, output_dir=f"stage-{stage}")
        if stage >= 2:
            assert differences(fingerprint(output), want) == [], (stage, order)


def test_a_cublaslt_that_accumulates_early_does_not_make_the_bits_depend_on_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATED_FAULT", "early_addend")
    job = Golden(tmp_path, "qwen2").job
    keys = {"device": "cuda", "bf16": True, "max_steps": 2}
    alone = job.launch(1, output_dir="alone", **keys)
    assert "so a separate kernel adds the gradients" in alone.stderr
    pair = job.train(2, output_dir="pair", **keys)
    assert differences(fingerprint(pair), fingerprint(tmp_path / "alone")) == []


def test_lora_with_packing_and_dropout(tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATED_ORDER", "last-stream")
    Golden(tmp_path, "llama-lora", "training_loraplus").check(5, 2, device="cuda", zero_stage=3)
    golden = Golden(tmp_path, "llama-lora", packed=True)
    golden.check_packed(1, device="cuda", output_dir="packed")
    dropping = {"lora_dropout": 0.3, "bf16": True, "sample_packing": True, "sequence_len": 64, "max_steps": 1}
    cpu, gpu = (golden.job.train(device=device, output_dir=device, **dropping) for device in ("cpu", "cuda"))
    want = read_state(cpu / "checkpoint-1")
    assert (
        max(relative_error(got, want[name]) for name, got in read_state(gpu / "checkpoint-1").items()) < 0.1
    )


@pytest.mark.parametrize(
    ("keys", "stage", "order"),
    [
        ({"load_in_4bit": True, "peft_trainable_token_indices": [5, 6, 70]}, 3, "last-stream"),
        (
            {
                "load_in_8bit": True,
                "lora_target_modules": ["embed_tokens"],
                "lora_modules_to_save": ["lm_head"],
            },
            2,
            "first-stream",
        ),
    ],
)
def test_a_quantized_base_streams_from_the_host(tmp_path, monkeypatch, keys, stage, order):
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(8, 101, 12))
    lora = {
        "adapter": "lora",
        "lora_r": 2,
        "lora_alpha": 4,
        "lora_target_linear": True,
        "neftune_noise_alpha": 5,
    }
    job = Job(
        tmp_path,
        base_model=MODELS / "llama-tied",
        datasets=[{"path": rows}],
        global_batch_size=4,
        **lora | keys,
    )
    cpu, gpu = (job.train(device=device, output_dir=device) for device in ("cpu", "cuda"))
    assert logged(gpu, "loss") == pytest.approx(logged(cpu, "loss"), rel=2e-3)
    assert logged(gpu, "grad_norm") == pytest.approx(logged(cpu, "grad_norm"), rel=2e-2)
    monkeypatch.setenv("EMULATED_ORDER", order)
    streamed = job.train(3, device="cuda", zero_stage=stage, layer_offloading=True)
    name = "adapter_model.safetensors"
    assert (streamed / name).read_bytes() == (gpu / name).read_bytes()


def test_the_native_reduction_with_recomputation(tmp_path):
    golden = Golden(tmp_path, "llama-tied")
    golden.check(3, 3, device="cuda", reduction="native", gradient_checkpointing=True, micro_batch_size=2)


@pytest.mark.parametrize("case", ["qwen3", "olmo2"])
def test_bf16_is_close(tmp_path, case):
    golden = Golden(tmp_path, case)
    output = golden.job.train(device="cuda", bf16=True, max_steps=1, micro_batch_size=3)
    assert logged(output, "loss")[0] == pytest.approx(golden.figures["loss"], rel=2e-3)
    assert all(error < 0.07 for error in golden.gradient_errors(output))


def test_tf32_rounds_and_is_off_by_default(tmp_path):
    golden = Golden(tmp_path, "llama")
    output = golden.job.train(device="cuda", tf32=True, max_steps=1, micro_batch_size=10)
    assert 1e-4 < max(golden.gradient_errors(output)) < 2e-2


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    """bf16 with heads of 64. A step is 7 micro-batches, so a second round leaves ranks idle."""
    folder = tmp_path_factory.mktemp("flash")
    sizes = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 3, "vocab_size": 101}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    job = Job(
        folder,
        base_model=write_model_config(folder / "model", **sizes, **heads),
        reinit_weights=True,
        datasets=[{"path": write_rows(folder / "rows.jsonl", random_rows(28, 101, 12))}],
        sequence_len=12,
        val_set_size=2,
        micro_batch_size=2,
        global_batch_size=13,
        max_steps=2,
        save_steps=1,
        device="cuda",
        overwrite_output_dir=True,
    )
    return job, job.train(output_dir="reference")


@pytest.mark.parametrize(("stage", "order"), [(2, "newest"), (3, "first-stream"), (3, "last-stream")])
def test_flash_attention_has_the_same_bits_on_five_ranks(flash, monkeypatch, stage, order):
    job, reference = flash
    monkeypatch.setenv("EMULATED_ORDER", order)
    assert differences(fingerprint(job.train(5, zero_stage=stage)), fingerprint(reference)) == []


LEAN = {"optimizer_state": "int8", "gradient_dtype": "bf16"}
OFFLOAD = {"offload_optimizer": True, "activation_offloading": True, "gradient_checkpointing": True}


@pytest.fixture(scope="module")
def lean(flash):
    return flash[0].train(output_dir="lean", **LEAN)


@pytest.mark.parametrize(
    ("stage", "ranks", "order"),
    [(2, 5, "newest"), (3, 2, "first-stream"), (2, 1, "last-stream"), (3, 3, "7")],
)
def test_less_memory_has_the_same_bits_on_any_gpus(flash, lean, monkeypatch, stage, ranks, order):
    monkeypatch.setenv("EMULATED_ORDER", order)
    start = {"resume_from_checkpoint": lean / "checkpoint-1"} if ranks == 3 else {}
    output = flash[0].train(ranks, zero_stage=stage, profile=ranks == 2, **LEAN, **OFFLOAD, **start)
    assert differences(fingerprint(output), fingerprint(lean)) == []


@pytest.mark.parametrize(
    ("stage", "options"), [(0, LEAN), (1, {"optimizer_state": "fp32", "gradient_dtype": "bf16"})]
)
def test_less_memory_is_close_in_the_low_stages(flash, stage, options):
    job, reference = flash
    output = job.train(2, zero_stage=stage, **options, **OFFLOAD)
    assert logged(output, "eval_loss") == pytest.approx(logged(reference, "eval_loss"), rel=1e-3)
    assert logged(output, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=1e-2)


def test_a_resume_on_other_gpus_has_the_same_bits(flash):
    job, reference = flash
    resumed = job.train(3, zero_stage=3, resume_from_checkpoint=reference / "checkpoint-1")
    assert differences(fingerprint(resumed), fingerprint(reference)) == []


def test_the_cpu_draws_the_same_model_and_resumes_a_checkpoint_of_a_gpu(flash):
    job, reference = flash
    for start in ({}, {"resume_from_checkpoint": reference / "checkpoint-1"}):
        output = job.train(device="cpu", **start)
        assert logged(output, "loss") == pytest.approx(logged(reference, "loss"), rel=1e-3)
        assert logged(output, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=1e-2)


@pytest.mark.parametrize(
    ("keys", "order"),
    [
        ({"zero_stage": 3, "hybrid_sharding": True, "offload_optimizer": True}, "last-stream"),
        ({"zero_stage": 2, "gradient_dtype": "bf16", "offload_optimizer": True}, "first-stream"),
    ],
)
def test_uneven_hosts_give_the_bits_of_one_gpu(tmp_path, monkeypatch, keys, order):
    monkeypatch.setenv("EMULATED_ORDER", order)
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(16, 101, 6))
    job = Job(
        tmp_path, base_model=MODELS / "qwen2", datasets=[{"path": rows}], global_batch_size=8, device="cuda"
    )
    want = fingerprint(job.train(output_dir="alone", **keys | {"offload_optimizer": False}))
    on_its_host = ["sh", "-c", 'ZRUN_HOST=$((OMPI_COMM_WORLD_RANK % 2)) exec "$@"', "sh"]
    result = run([MPIRUN, "-np", "5", *on_its_host, *job.command(1, **keys)], tmp_path)
    assert result.returncode == 0, result.stderr
    assert "2 hosts" in result.stderr
    assert differences(fingerprint(tmp_path / "out"), want) == []
