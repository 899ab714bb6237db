"""What ZeroAdamW does with the habits of PyTorch programs, on one rank."""

import copy
import gc
import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from harness import ROOT, ZRUN, read_state, run
from torch import nn

import zrun
from zrun import _weights
from zrun.torch import ZeroAdamW

INPUTS = torch.linspace(-1, 1, 12).view(3, 4)
FROZEN_SAMPLE = ROOT / "test" / "fixtures" / "checkpoint-v3-torch"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def backward(model, scale=1.0):
    (model(INPUTS * scale).square().sum()).backward()


@pytest.fixture
def twins():
    ours, theirs = network(), network()
    return (ours, ZeroAdamW(ours, lr=0.1)), (theirs, torch.optim.AdamW(theirs.parameters(), lr=0.1))


def assert_same_weights(first, second, tolerance=1e-5):
    for got, want in zip(first.parameters(), second.parameters(), strict=True):
        torch.testing.assert_close(got.float(), want.float(), rtol=tolerance, atol=tolerance)


def throw_a_batch_away(model, optimizer):
    backward(model, 5)
    optimizer.zero_grad()


def throw_it_away_through_the_module(model, _):
    backward(model, 5)
    model.zero_grad()


def fail_in_the_backward_pass(model, optimizer):
    hidden = model[0](INPUTS)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[2](hidden).sum().backward()
    optimizer.zero_grad()


def assign_a_gradient(model, _):
    model[0].bias.grad = torch.ones(6)


def ask_for_gradients_between_passes(model, _):
    backward(model, 2)
    torch.autograd.grad(model(INPUTS).sum(), list(model.parameters()))


def ask_for_gradients_and_throw_all_away(model, optimizer):
    ask_for_gradients_between_passes(model, optimizer)
    model.zero_grad()


def clip_a_batch_and_throw_it_away(model, optimizer):
    backward(model)
    if isinstance(optimizer, ZeroAdamW):
        optimizer.clip_grad_norm_(1e-7)
    model.zero_grad()


def load_other_weights(model, _):
    model.load_state_dict({name: value / 2 for name, value in model.state_dict().items()})


def replace_the_data(model, _):
    model[2].weight.data = model[2].weight.data * 3


def freeze_or_thaw(model, _):
    model[2].requires_grad_(not model[2].weight.requires_grad)


def step_with_a_closure(model, optimizer):
    assert optimizer.step(lambda: backward(model) or 7) == 7
    optimizer.zero_grad()


@pytest.mark.parametrize(
    "habit",
    [
        throw_a_batch_away,
        throw_it_away_through_the_module,
        fail_in_the_backward_pass,
        assign_a_gradient,
        ask_for_gradients_between_passes,
        ask_for_gradients_and_throw_all_away,
        clip_a_batch_and_throw_it_away,
        load_other_weights,
        replace_the_data,
        freeze_or_thaw,
        step_with_a_closure,
    ],
)
def test_a_habit_has_the_effect_that_it_has_with_torch(twins, habit):
    for model, optimizer in twins:
        for _ in range(3):
            habit(model, optimizer)
            backward(model)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(twins[0][0], twins[1][0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_unit_leaves_once_and_during_the_backward_pass(monkeypatch, reentrant):
    monkeypatch.setitem(_weights.UNIT_ELEMENTS, "cpu", 20)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 4))
    optimizer = ZeroAdamW(model)
    events = []
    send = optimizer._gradients._send
    monkeypatch.setattr(optimizer._gradients, "_send", lambda unit: (events.append(unit), send(unit)))
    for _ in range(2):  # The first pass finds that the last layer is unused.
        events.clear()
        hidden = INPUTS.clone().requires_grad_()
        for index, layer in enumerate(model[:3]):
            hidden = torch.utils.checkpoint.checkpoint(layer, hidden, use_reentrant=reentrant)
            hidden.register_hook(lambda _, index=index: events.append(f"layer {index}"))
        hidden.sum().backward()
        assert [event for event in events if isinstance(event, int)] == [3, 2, 1, 0]
    assert events.index(2) < events.index("layer 0")


@pytest.mark.parametrize(
    "types", [(torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2]
)
def test_narrow_parameters_follow_master_weights_that_see_edits(types, tmp_path):
    model = nn.ParameterList(nn.Parameter(torch.ones(5, dtype=dtype)) for dtype in types)
    optimizer = ZeroAdamW(model, lr=1e-4, weight_decay=0)
    model[0].data.fill_(3)
    optimizer.load(optimizer.save(tmp_path))
    model[0].data.sub_(1)
    for _ in range(200):  # Each step alone is too small for those types.
        model[0].detach().clamp_(-5, 5)
        sum(parameter.sum() for parameter in model).backward()
        optimizer.step()
    for parameter, dtype, want in zip(model, types, (1.98, 0.98), strict=True):
        torch.testing.assert_close(parameter.detach(), torch.full((5,), want, dtype=dtype), rtol=1e-5, atol=0)


def test_a_sparse_gradient_counts_as_its_dense_form():
    models = [
        nn.Embedding.from_pretrained(INPUTS.clone(), freeze=False, sparse=sparse) for sparse in (True, False)
    ]
    for model, optimizer in zip(
        models, (ZeroAdamW(models[0]), torch.optim.AdamW(models[1].parameters())), strict=True
    ):
        model(torch.tensor([2, 2])).sum().backward()
        optimizer.step()
    assert_same_weights(*models)


def test_parameters_are_the_librarys_memory_until_the_optimizer_ends():
    model = network()
    optimizer = ZeroAdamW(model)
    view, address = model[0].weight.detach(), model[0].weight.data_ptr()
    backward(model)
    optimizer.step()
    assert model[0].weight.data_ptr() == address
    assert not torch.equal(view, network()[0].weight)
    del optimizer
    gc.collect()
    assert model[0].weight.data_ptr() != address
    assert torch.equal(view, model[0].weight)
    backward(model)
    assert type(model[0].weight.grad) is torch.Tensor


def test_a_newer_optimizer_takes_over(twins):
    (ours, older), (theirs, reference) = twins
    for model, optimizer in ((ours, ZeroAdamW(ours, lr=0.1)), (theirs, reference)):
        backward(model)
        optimizer.step()
    assert_same_weights(ours, theirs)
    with pytest.raises(zrun.Error, match="a newer one has taken over"):
        older.step()


def test_a_step_that_is_not_finite_is_skipped_and_logged(twins, caplog):
    model, optimizer = twins[0]
    backward(model, math.nan)
    optimizer.step()
    assert_same_weights(model, network(), 0)
    assert "step 1 was skipped" in caplog.text


def test_what_would_silently_go_wrong_is_refused(twins, tmp_path):
    model, optimizer = twins[0]
    backward(model)
    refusals = {
        "optimizer.clip_grad_norm_": lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
        "optimizer.save": optimizer.state_dict,
        "all of ZeroAdamW's state": lambda: copy.deepcopy(optimizer),
        "at the start": lambda: optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
        "weights_only": lambda: optimizer.save(tmp_path, {"unreadable": subprocess.CompletedProcess([], 0)}),
        "does not exist": lambda: optimizer.load(tmp_path / "missing"),
        "module first": lambda: ZeroAdamW(network().parameters()),
        "stage is 1 or 2": lambda: ZeroAdamW(network(), stage=3),
        "state is": lambda: ZeroAdamW(network(), state="fp8"),
        "float64": lambda: ZeroAdamW(network().double()),
        "is on meta": lambda: ZeroAdamW(network().to("meta")),
        "ModuleDict": lambda: ZeroAdamW(network(), network().parameters()),
        "nothing to train": lambda: ZeroAdamW(network().requires_grad_(False)),
        "learning rate": lambda: ZeroAdamW(network(), lr=-1).step(),
    }
    for words, call in refusals.items():
        with pytest.raises(zrun.Error, match=words) as raised:
            call()
        assert raised.value.exit_status == 2
    assert optimizer.resume(tmp_path / "missing") is None

    thawed = network()
    thawed[0].requires_grad_(False)
    optimizer = ZeroAdamW(thawed)
    backward(thawed.requires_grad_())
    with pytest.raises(zrun.Error, match="weight has a gradient, but no ZeroAdamW"):
        optimizer.step()

    optimizer = ZeroAdamW(model := network())
    backward(model)
    model[2].zero_grad()
    with pytest.raises(zrun.Error, match="cannot be reset"):
        optimizer.step()
    with pytest.raises(zrun.Error, match="is itself a checkpoint"):
        optimizer.resume(optimizer.save(tmp_path))
    assert optimizer.resume(tmp_path), "even without `extra`"
    model[0].bias.data = torch.zeros(6)
    with pytest.raises(zrun.Error, match="put it back"):
        optimizer.save(tmp_path)
    model[2].bias.data = model[0].bias.data[:2]
    with pytest.raises(zrun.Error, match="share their data"):
        ZeroAdamW(model)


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
    want, _ = sample_run(lambda model, lr: torch.optim.AdamW(model.parameters(), lr), 5)
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=1e-4, atol=1e-5)

    zckpt = Path(ZRUN).with_name("zckpt")
    saved = optimizer.save(tmp_path)
    tensors = json.loads(run([zckpt, "inspect", saved, "--json"], tmp_path).stdout)["tensors"]
    assert [tensor["updates"] for tensor in tensors] == [5, 5, 5, 4, 4]
    for words in (["verify", saved], ["export", saved, "state", "--format", "state"]):
        result = run([zckpt, *words], tmp_path)
        assert result.returncode == 0, result.stderr
    assert len(read_state(saved)) == 10
