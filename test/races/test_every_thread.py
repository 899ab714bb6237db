"""Runs with every kind of thread that zrun has at work at once."""

import pytest
from harness import PROSE, TINY_LLAMA, Job, logged, run, write_rows
from hub_harness import REPO, Site
from testhub import Hub

OFFLOADING = {"offload_optimizer": True, "gradient_checkpointing": "offload"}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "lora_target_linear": True}
# Each has its ranks and its keys.
CASES = {
    "alone": (1, {"bf16": False, "sample_packing": True}),
    "stage_1": (2, {"zero_stage": 1, "optimizer_state": "int8"}),
    "stage_2": (2, {"zero_stage": 2, "bf16": False, "save_from_copy": True}),
    "stage_3": (2, {"zero_stage": 3, **OFFLOADING}),
    "lora": (2, {"zero_stage": 3, "reduction": "native", **LORA}),
}


@pytest.fixture
def site(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        yield Site(hub, tmp_path)


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("base"), base_model=TINY_LLAMA, reinit_weights=True, sequence_len=8)
    return job.train(datasets=[{"path": str(PROSE), "type": "completion"}], max_steps=1)


def succeed(site, command):
    result = run(command, site.folder, env=site.environment)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("ranks", "keys"), CASES.values(), ids=CASES.keys())
def test_tokenizing_training_saving_tracing_publishing_and_resuming(site, base_model, ranks, keys):
    paragraphs = [{"text": text} for text in PROSE.read_text().split("\n\n")]
    rows = write_rows(site.folder / "rows.jsonl", paragraphs)
    job = Job(
        site.folder,
        base_model=base_model,
        datasets=[{"path": path, "type": "completion"} for path in (rows, PROSE)],
        val_set_size=4,
        # Enough for the kernels to share their work out.
        sequence_len=128,
        micro_batch_size=3,
        threads=2,
        max_steps=3,
        save_steps=1,
        save_total_limit=1,
        hub_model_id=REPO,
        **keys,
    )
    succeed(site, job.command(ranks, "--profile"))
    assert "zrun-latest.json" in site.hub.files(REPO)
    site.run("zckpt", "verify", "out/checkpoint-3")
    succeed(site, job.command(ranks, resume_from_checkpoint=f"hf://{REPO}", output_dir="new", max_steps=4))
    assert len(logged(site.folder / "new", "loss")) == 4
