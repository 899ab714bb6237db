"""Several ranks on each of several hosts: the bits of one rank, and the network traffic that was planned."""

import json

import pytest
from harness import Job, random_rows, run, write_model_config, write_rows

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 1024}


@pytest.fixture
def job(tmp_path):
    return Job(
        tmp_path,
        base_model=write_model_config(tmp_path / "model", **SIZES),
        reinit_weights=True,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(96, 1024, 8))}],
        sequence_len=8,
        max_steps=2,
        save_strategy="no",
        overwrite_output_dir=True,
    )


@pytest.mark.parametrize(
    ("ranks_by_host", "in_turns", "rounds", "keys"),
    [
        ((6, 6), False, 1, {}),
        ((3, 3, 1), False, 2, {"zero_stage": 3, "hybrid_sharding": True}),
        ((3, 3, 2), True, 2, {"gradient_dtype": "bf16", "bf16": True}),
    ],
)
def test_the_interfaces_count_what_the_plan_says(job, network, ranks_by_host, in_turns, rounds, keys):
    ranks = sum(ranks_by_host)
    keys = keys | {"global_batch_size": ranks * rounds}
    want = (job.train(output_dir="alone", **keys) / "model.safetensors").read_bytes()
    hosts = [f"--ranks={ranks}", f"--ranks-per-host={ranks_by_host[0]}"]
    plan = json.loads(job.launch(1, "plan", "--json", *hosts, **keys).stdout)

    # The difference between two runs leaves out what starting and saving send.
    counts = [network.sent_bytes()]
    for steps in (1, 2):
        command = network.mpirun(job.folder, job.command(1, max_steps=steps, **keys), ranks_by_host, in_turns)
        result = run(command, job.folder)
        assert result.returncode == 0, result.stderr
        counts.append(network.sent_bytes())
    busiest = max((last - middle) - (middle - first) for first, middle, last in zip(*counts, strict=True))

    assert (job.folder / "out" / "model.safetensors").read_bytes() == want
    assert busiest == pytest.approx(plan["network_bytes_per_host"], rel=0.1)
    assert busiest <= 2 * rounds * 4 * plan["trained_parameters"]
