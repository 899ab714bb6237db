"""What ZeroAdamW's checkpoints hold beside the trained weights and their moments."""

import copy
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from harness import MODELS, ROOT, ZRUN, read_state, run
from torch import nn

import zrun
from zrun import _contents, _torch_state
from zrun.torch import ZeroAdamW

INPUTS = torch.linspace(-1, 1, 12).view(3, 4)
FIXTURES = ROOT / "test" / "fixtures"
FROZEN_SAMPLE = FIXTURES / "checkpoint-v3-torch"


def adamw(model, **settings):
    return torch.optim.AdamW(model.parameters(), **settings)


class Distiller(nn.Module):
    """It has a base that never changes, a teacher that follows the student, a buffer and extra state."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.arange(40_000.0).cos().view(-1, 4), requires_grad=False)
        self.student = nn.Linear(4, 4, bias=False)
        self.student.weight.data = torch.arange(16.0).sin().view(4, 4)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("center", torch.zeros(4))
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self):
        self.calls += 1
        target = self.teacher(self.base[self.calls : self.calls + 3])
        self.center = 0.5 * self.center + target.mean(0)
        return (self.student(INPUTS) - target - self.center).square().sum()


def distill(model, optimizer, steps):
    for _ in range(steps):
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
        model.teacher.weight.data.lerp_(model.student.weight.data, 0.3)
    return model.state_dict()


def start(make=ZeroAdamW):
    model = Distiller()
    return model, make(model, lr=0.05)


def test_a_teacher_and_extra_state_survive_resumes_and_the_base_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(_torch_state, "FILE_LIMIT_BYTES", 1000)
    for steps in (3, 0, 2):  # The second run saves a teacher that it has only loaded.
        model, optimizer = start()
        optimizer.resume(tmp_path)
        got = distill(model, optimizer, steps)
        saved = optimizer.save(tmp_path)
    torch.testing.assert_close(got, distill(*start(adamw), 5))
    assert len(list(saved.glob("torch_frozen.pt.*"))) > 1
    assert sum(file.stat().st_size for file in saved.iterdir()) < model.base.nbytes / 10


def test_version_2_of_the_state_resumes_as_torch_would(tmp_path):
    checkpoint = shutil.copytree(FIXTURES / "torch-state-v2" / "checkpoint-3", tmp_path / "checkpoint-3")
    model, optimizer = start()
    optimizer.load(checkpoint)
    torch.testing.assert_close(distill(model, optimizer, 2), distill(*start(adamw), 5))


def test_what_an_earlier_optimizer_trained_is_saved_by_the_next(tmp_path):
    def second_phase(model):
        model.student.requires_grad_(False)
        return ZeroAdamW(model, model.teacher.requires_grad_().parameters())

    model, optimizer = start()
    distill(model, optimizer, 2)
    optimizer.close()
    saved = second_phase(model).save(tmp_path)
    second_phase(resumed := Distiller()).load(saved)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_run_can_go_back_only_to_a_checkpoint_that_has_its_teacher(tmp_path):
    model, optimizer = start()
    before_any_change = optimizer.save(tmp_path)
    want = copy.deepcopy(distill(model, optimizer, 1))
    saved = optimizer.save(tmp_path)
    distill(model, optimizer, 1)
    optimizer.load(saved)
    torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0)
    with pytest.raises(zrun.Error, match=r"teacher\.weight has changed in this run"):
        optimizer.load(before_any_change)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.register_buffer("center", torch.zeros(5)), "center has shape"),
        (lambda model: model.register_buffer("more", torch.zeros(5)), "it has no buffer more"),
        (lambda model: delattr(model, "center"), "the model has no buffer center"),
        (lambda model: delattr(model, "teacher"), "no parameter teacher.weight"),
    ],
)
def test_a_checkpoint_whose_state_does_not_fit_is_refused(tmp_path, change, words):
    model, optimizer = start()
    distill(model, optimizer, 1)
    saved = optimizer.save(tmp_path)
    change(other := Distiller())
    with pytest.raises(zrun.Error, match=words):
        ZeroAdamW(other).load(saved)


def start_on_llama(change=lambda _model: None, **arguments):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS / "llama")
    model.lm_head.requires_grad_(False)
    change(model)
    return ZeroAdamW(model, **{"lr": 1e-3, "run_settings": {"dataset": "poems"}} | arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"lr": 1e-4}, r"lr \(0.001 then, 0.0001 now\)"),
        ({"run_settings": {"dataset": "code"}}, "dataset"),
        ({"change": lambda model: model.config.rope_parameters.update(rope_theta=9.0)}, "rope_parameters"),
        ({"change": lambda model: model.lm_head.weight.add_(1)}, "the frozen parameter lm_head.weight"),
    ],
)
def test_resume_refuses_another_run_and_load_warns(tmp_path, caplog, arguments, words):
    saved = start_on_llama().save(tmp_path)
    assert start_on_llama(stage=1, state="bf16").resume(tmp_path)
    assert not caplog.text
    other = start_on_llama(**arguments)
    with pytest.raises(zrun.Error, match=f"another run, which differs in {words}"):
        other.resume(tmp_path)
    other.load(saved)
    assert "a new run starts from it" in caplog.text


def test_a_save_that_cannot_fit_is_refused_before_it_writes(tmp_path):
    program = """
import torch, zrun.torch
try:
    zrun.torch.ZeroAdamW(torch.nn.Linear(500, 500)).save("out")
except zrun.Error as error:
    print(error)
"""
    (tmp_path / "out").mkdir()
    script = 'mount -t tmpfs -o size=1m none out || exit 99; "$0" -c "$1"; ls -A out'
    result = run(["unshare", "-rm", "sh", "-c", script, sys.executable, program], tmp_path)
    if result.returncode != 0:
        pytest.skip("this user may not mount a file system")
    assert re.fullmatch(r"the checkpoint needs 2\.9 MiB, but .* free some space.*\n", result.stdout)


def test_other_groups_are_refused(tmp_path):
    model = nn.Linear(2, 2)
    saved = ZeroAdamW(model).save(tmp_path)
    with pytest.raises(zrun.Error, match="1 parameter groups"):
        ZeroAdamW(model, [{"params": [model.weight]}, {"params": [model.bias]}]).load(saved)


def test_a_module_may_resize_its_buffer_when_it_loads(tmp_path):
    class Queue(nn.Linear):
        def __init__(self, length):
            super().__init__(2, 2)
            self.register_buffer("items", torch.arange(length))

        def _load_from_state_dict(self, state, prefix, *others):
            self.items.resize_(state[prefix + "items"].shape)
            super()._load_from_state_dict(state, prefix, *others)

    saved = ZeroAdamW(Queue(3)).save(tmp_path)
    ZeroAdamW(model := Queue(0)).load(saved)
    assert model.items.tolist() == [0, 1, 2]


def test_saving_a_step_again_sees_every_edit(tmp_path):
    optimizer = ZeroAdamW(model := nn.Linear(2, 2))
    optimizer.save(tmp_path)
    optimizer.save(tmp_path)
    assert [path.name for path in tmp_path.glob("*-*")] == ["checkpoint-0"]
    model.bias.data.fill_(7)
    saved = optimizer.save(tmp_path)
    ZeroAdamW(other := nn.Linear(2, 2)).load(saved)
    assert other.bias.tolist() == [7, 7]


def test_data_that_is_swapped_in_for_a_save_can_be_swapped_out(tmp_path):
    optimizer = ZeroAdamW(model := nn.Linear(2, 2))
    want = model.bias.tolist()
    trained, model.bias.data = model.bias.data, torch.ones(2)
    saved = optimizer.save(tmp_path)
    model.bias.data = trained
    ZeroAdamW(other := nn.Linear(2, 2)).load(saved)
    assert (model.bias.tolist(), other.bias.tolist()) == (want, [1, 1])


@pytest.mark.parametrize(
    ("loaded", "trained"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.float32, torch.float16)],
)
def test_transformers_loads_the_type_that_was_trained(tmp_path, loaded, trained):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS / "llama", dtype=loaded).to(trained)
    optimizer = ZeroAdamW(model, lr=1e-4)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    again = transformers.AutoModelForCausalLM.from_pretrained(optimizer.save(tmp_path))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_fingerprint_sees_each_bit_and_the_order(monkeypatch):
    monkeypatch.setattr(_contents, "CHUNK_WORDS", 2)
    monkeypatch.setattr(_contents, "_factors", _contents._factors.__wrapped__)
    values = torch.arange(20, dtype=torch.uint8)[1:]
    variants = [values, values.flip(0), values.roll(4), values.roll(8)]
    for bit in range(8 * len(values)):
        variants.append(values.clone())
        variants[-1][bit // 8] ^= 1 << bit % 8
    variants += [torch.eye(3).to_sparse(), (2 * torch.eye(3)).to_sparse(), torch.tensor(1.0), torch.ones(0)]
    assert len({_contents.fingerprint([variant]) for variant in variants}) == len(variants)
    assert _contents.fingerprint([values]) == _contents.fingerprint([values.repeat_interleave(2)[::2]])


def sample_run(optimizer_class, steps, checkpoint=None):
    """Its first three steps are the frozen sample. The last layer has no gradient in the second."""
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 2))
    for parameter in model.parameters():
        parameter.data = torch.arange(1.0, parameter.numel() + 1).sin().view_as(parameter)
    optimizer = optimizer_class(model, lr=0.5 if checkpoint else 0.05)
    first_step = optimizer.load(checkpoint).extra["next"] if checkpoint else 1
    for step in range(first_step, steps + 1):
        model[: 2 if step == 2 else 3]((INPUTS * step).cos()).exp().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def test_the_frozen_checkpoint_goes_on_as_torch_would(tmp_path):
    checkpoint = shutil.copytree(FROZEN_SAMPLE / "checkpoint-3", tmp_path / "checkpoint-3")
    got, optimizer = sample_run(ZeroAdamW, 5, checkpoint)
    want, _ = sample_run(adamw, 5)
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=1e-4, atol=1e-5)

    zckpt = Path(ZRUN).with_name("zckpt")
    saved = optimizer.save(tmp_path)
    tensors = json.loads(run([zckpt, "inspect", saved, "--json"], tmp_path).stdout)["tensors"]
    assert [tensor["updates"] for tensor in tensors] == [5, 5, 5, 4, 4]
    for words in (["verify", saved], ["export", saved, "state", "--format", "state"]):
        result = run([zckpt, *words], tmp_path)
        assert result.returncode == 0, result.stderr
    assert len(read_state(saved)) == 10
