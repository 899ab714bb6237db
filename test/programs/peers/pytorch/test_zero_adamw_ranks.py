"""ZeroAdamW on 5 ranks under mpirun, resumed on 3 under torchrun, beside torch.optim.AdamW on one."""

import json
import os
import re
import sys

import ddp_cases
import pytest
import torch
import torch_cases
import transformers
from harness import MPIRUN, free_port, read_state, read_tensors, relative_error, run

FIRST_STEPS = 4
QUIET = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero_adamw")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    commands = [
        [MPIRUN, "-np", "5", sys.executable, torch_cases.__file__, folder, str(FIRST_STEPS), "10"],
        [
            *torchrun,
            f"--master-port={free_port()}",
            "--nproc-per-node=3",
            torch_cases.__file__,
            folder,
            "7",
            "20",
        ],
    ]
    output = ""
    for command in commands:
        result = run(command, folder, env=os.environ | QUIET)
        assert result.returncode == 0, result.stderr
        output += result.stdout
    return folder, output


@pytest.mark.parametrize(("steps", "ranks"), [(FIRST_STEPS, 5), (torch_cases.STEPS, 3)])
@pytest.mark.parametrize("case", torch_cases.CASES)
def test_weights_moments_and_norms_are_those_of_torch(runs, case, steps, ranks):
    folder = runs[0] / case
    torch.manual_seed(0)
    first = dict(torch_cases.CASES[case][0]().named_parameters())
    model, optimizer, norms = torch_cases.train_alone(case, steps)
    assert min(norms) > 0.25, "clipping must matter"
    assert json.loads((folder / "norms.json").read_text())[:steps] == pytest.approx(norms, rel=1e-5)

    on_ranks = [torch.load(folder / f"rank-{rank}-step-{steps}.pt") for rank in range(ranks)]
    saved = read_tensors(folder / f"checkpoint-{steps}" / "model.safetensors")
    moments = read_state(folder / f"checkpoint-{steps}")
    assert set(saved) == {name for name, parameter in first.items() if parameter.requires_grad}
    for name, parameter in model.named_parameters():
        got = on_ranks[0][name]
        assert all(torch.equal(other[name], got) for other in on_ranks)
        if parameter not in optimizer.state:
            assert torch.equal(got, first[name]), name
            continue
        assert (saved[name] == got.numpy()).all()
        change, wanted_change = ((now - first[name]).detach().numpy() for now in (got, parameter))
        assert relative_error(change, wanted_change) < 1e-4, name
        for moment in ("exp_avg", "exp_avg_sq"):
            want = optimizer.state[parameter][moment].contiguous().numpy()
            assert relative_error(moments[f"{moment}.{name}"], want) < 1e-4, name


def test_buffers_go_on_from_the_checkpoint(runs):
    state = torch.load(runs[0] / "conv-stage-2" / "rank-2-step-7.pt")
    assert state["norm.num_batches_tracked"] == 4 * 3 + 3 * 5


def test_transformers_loads_the_checkpoint(runs):
    folder = runs[0] / "llama"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-7").state_dict()
    assert all(
        torch.equal(loaded[name], want) for name, want in torch.load(folder / "rank-0-step-7.pt").items()
    )


def test_the_example_learns_across_both_launchers(runs):
    steps, losses = zip(*re.findall(r"step (\d+) loss (\S+)", runs[1]), strict=True)
    assert list(map(int, steps)) == list(range(1, 21))
    assert float(losses[-1]) < float(losses[10]) < float(losses[0]) - 1


ONE_RANK_SAVES = """
import os, sys, torch
from zrun.torch import ZeroAdamW
if sys.argv[1] == "gloo":
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    os.environ["RANK"], os.environ["WORLD_SIZE"] = os.environ["OMPI_COMM_WORLD_RANK"], "2"
model = torch.nn.Sequential(*(torch.nn.Linear(1500, 1500) for _ in range(3)))
optimizer = ZeroAdamW(model)
while True:
    model(torch.ones(1500)).sum().backward()
    optimizer.step()
    if optimizer.rank == 0:
        optimizer.save("out")
"""


@pytest.mark.parametrize(("carrier", "said"), [("mpi", "the ranks disagree"), ("gloo", "save included")])
def test_a_call_on_one_rank_alone_ends_the_job_with_its_cause(tmp_path, carrier, said):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [MPIRUN, "-np", "2", sys.executable, "-c", ONE_RANK_SAVES, carrier]
    result = run(command, tmp_path, env=os.environ | QUIET | meeting)
    assert result.returncode == 1
    assert said in result.stderr


@pytest.mark.parametrize("carrier", ["mpi", "gloo"])
def test_each_rank_ends_where_it_would_under_ddp(tmp_path, carrier):
    port = str(free_port())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = {
        "mpi": [MPIRUN, "-np", "2", sys.executable],
        "gloo": [*torchrun, f"--master-port={port}", "--nproc-per-node=2"],
    }[carrier]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    result = run([*command, ddp_cases.__file__], tmp_path, env=os.environ | QUIET | meeting)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("all cases hold") == 2
