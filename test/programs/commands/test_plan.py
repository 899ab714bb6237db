"""zrun plan, the refusal of a run that cannot fit, and micro_batch_size: auto."""

import json
import re

import pytest
from harness import ZRUN, Job, logged, random_rows, run, write_model_config, write_rows

OLMO_2_1B = {
    "model_type": "olmo2",
    "vocab_size": 100352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "tie_word_embeddings": False,
}


@pytest.fixture
def job(tmp_path):
    return Job(
        tmp_path,
        base_model=write_model_config(tmp_path / "model"),
        reinit_weights=True,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(64, 100, 16))}],
        sequence_len=512,
        micro_batch_size=8,
        max_steps=2,
        save_steps=1,
    )


def plan(job, *words, **overrides):
    result = job.launch(1, "plan", "--json", *words, **overrides)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_large_cluster_from_a_config_json_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(OLMO_2_1B))
    (tmp_path / "train.cfg").write_text("base_model: .\nzero_stage: 3\nglobal_batch_size: 2000\n")
    options = ["--ranks", "1024", "--memory", "80GiB", "--tflops=400", "--link", "400Gbit/s"]
    got = plan(Job(tmp_path), *options, device="cuda")
    assert (got["parameters"], got["tensors"]) == (1_484_916_736, 179)
    assert (got["rounds"], got["idle_ranks_in_last_round"], got["fits"]) == (2, 48, True)
    groups = got["memory"]
    assert [group["first_rank"] for group in groups] == [0] + [
        group["last_rank"] + 1 for group in groups[:-1]
    ]
    state = sum(group["state_bytes"] * (group["last_rank"] - group["first_rank"] + 1) for group in groups)
    assert state == pytest.approx(5_939_666_944, rel=1e-4)
    assert got["checkpoint_bytes"] == pytest.approx(6 * got["parameters"], rel=0.01)
    largest = got["estimates"][-1]
    assert largest["ranks"] == 1024
    assert largest["traffic_seconds"] == pytest.approx(got["traffic_bytes"] / 50e9)
    assert largest["scaling"] < got["estimates"][0]["scaling"] == 1
    assert "not measured" in Job(tmp_path).launch(1, "plan", *options).stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "train.cfg"]


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_the_disk_figures_are_a_little_above_the_files(job, state):
    got = plan(job, ranks=3, optimizer_state=state)
    output = job.train(3, optimizer_state=state)
    assert 0.9 * got["checkpoint_bytes"] < folder_bytes(output / "checkpoint-2") <= got["checkpoint_bytes"]
    assert 0.9 * got["disk_bytes"] < folder_bytes(output) <= got["disk_bytes"]


def test_a_run_that_cannot_fit_is_refused_before_its_data_and_each_remedy_works(job):
    memory = int(1.1 * plan(job, ranks=2, micro_batch_size=1, gradient_checkpointing=True)["peak_bytes"])
    refused = job.launch(2, memory=memory, datasets="[{path: missing.jsonl}]")
    assert refused.returncode == 2
    assert refused.stderr.count("out of memory: a rank needs") == 1
    remedies = re.findall(r"^  (--.*)  \(", refused.stderr, re.MULTILINE)
    assert remedies[0].startswith("--gradient_checkpointing=true")
    assert remedies == [
        " ".join(way["flags"]) for way in plan(job, ranks=2, memory=memory)["remedies"] if way["ranks"] == 2
    ]
    for flags in remedies:
        result = job.launch(2, *flags.split(), memory=memory, overwrite_output_dir=True)
        assert result.returncode == 0, result.stderr
        assert "tight" not in result.stderr
        assert "2, global batch size 16" in result.stderr


def test_the_host_is_shared_among_its_ranks(job):
    result = job.launch(
        2,
        base_model=write_model_config(job.folder / "wide", intermediate_size=1 << 24, num_hidden_layers=500),
    )
    assert result.returncode == 2
    assert "for each of its 2 ranks" in result.stderr


def test_short_rows_train_although_rows_of_sequence_len_would_not_fit(job):
    known = plan(job, ranks=2, sequence_len=1 << 16)
    length = int((1 << 16) * 1.3 * known["available_bytes"] / known["peak_bytes"])
    if length > 1 << 21 or plan(job, ranks=2, sequence_len=length)["fits"]:
        pytest.skip("this machine has too much memory or swap")
    result = job.launch(2, sequence_len=length)
    assert result.returncode == 0, result.stderr
    assert "but the longest sample has only 16 tokens" in result.stderr


def test_auto_takes_the_plans_choice_and_a_resume_keeps_it(job):
    memory = plan(job, micro_batch_size=3)["peak_bytes"]
    auto = {"micro_batch_size": "auto", "global_batch_size": 12}
    assert plan(job, memory=memory, **auto)["micro_batch_size"] == 2
    first = job.train(memory=memory, **auto)
    assert json.loads((first / "trainer_state.json").read_text())["train_batch_size"] == 2
    assert plan(job, ranks=3, **auto)["micro_batch_size"] == 4
    resumed = job.launch(3, resume_from_checkpoint=first / "checkpoint-1", output_dir="resumed", **auto)
    assert "micro_batch_size is 2, as in the checkpoint" in resumed.stderr
    assert logged(job.folder / "resumed", "grad_norm") == logged(first, "grad_norm")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["plan", "--ranks", "0"], "--ranks"),
        (["plan", "--memory", "80"], "with its unit"),
        (["plan", "--link", "5GB/s"], "--tflops"),
        (["plan", "--tflops", "nan"], "--tflops"),
        (["plan", "--tflops", "1", "--link", "50"], "such as 50GB/s"),
        (["probe", "--sizes", "1,x"], "--sizes"),
        (
            ["plan", "--ranks=1048576", "--gradient_accumulation_steps=1048576", "--micro_batch_size=999"],
            "2^48",
        ),
        (["--ranks=4"], "there is no option '--ranks'"),
    ],
)
def test_a_wrong_option_is_named(job, words, said):
    result = run([ZRUN, *words, "train.cfg"], job.folder)
    assert result.returncode == 2
    assert said in result.stderr
