"""What ZeroAdamW does with the habits of PyTorch programs, on one rank."""

import copy
import gc
import math
import subprocess

import pytest
import torch
from torch import nn

import zrun
from zrun import _weights
from zrun.torch import ZeroAdamW

INPUTS = torch.linspace(-1, 1, 12).view(3, 4)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def backward(model, scale=1.0):
    (model(INPUTS.to(model[0].weight.dtype) * scale).square().sum()).backward()


@pytest.fixture(params=[1000, 10], ids=["one unit", "many units"])
def twins(request, monkeypatch):
    monkeypatch.setitem(_weights.UNIT_ELEMENTS, "cpu", request.param)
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


def fail_and_keep_the_gradient(model, _):
    hidden = model[0](INPUTS)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[2](hidden).sum().backward()


def fail_in_the_backward_pass(model, optimizer):
    fail_and_keep_the_gradient(model, optimizer)
    optimizer.zero_grad()


def fail_and_reset_the_module(model, optimizer):
    fail_and_keep_the_gradient(model, optimizer)
    model.zero_grad()


def fail_in_a_later_pass(model, optimizer):
    backward(model, 3)
    fail_and_keep_the_gradient(model, optimizer)


def fail_in_a_later_pass_and_reset_the_module(model, optimizer):
    fail_in_a_later_pass(model, optimizer)
    model.zero_grad()


def fail_and_step(model, optimizer):
    fail_and_keep_the_gradient(model, optimizer)
    optimizer.step()
    optimizer.zero_grad()


def fail_in_a_parameters_hook(model, _):
    backward(model, 3)
    with model[0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        backward(model, 2)


def clamp_the_sum_in_a_hook(model, _):
    def clamp(parameter):
        if parameter.grad is not None:
            parameter.grad.clamp_(-0.5, 0.5)

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(clamp)
    backward(model, -3)


def drop_a_gradient_in_a_hook(model, _):
    model[2].bias.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    backward(model, 2)


def mask_in_a_hook_of_the_accumulator(model, _):
    def mask(*_):
        model[0].weight.grad[:3] = 0

    model.accumulator = torch.autograd.graph.get_gradient_edge(model[0].weight).node
    model.accumulator.register_hook(mask)


def keep_zero_gradients(model, optimizer):
    backward(model)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    model[0](INPUTS).sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    optimizer.zero_grad()


def measure_the_norm_between_passes(model, optimizer):
    backward(model, 0.01)
    if isinstance(optimizer, ZeroAdamW):
        optimizer.clip_grad_norm_(float(optimizer.clip_grad_norm_(math.inf)) * 1.01)


def share_the_memory(model, _):
    model.share_memory()


def convert_and_convert_back(model, _):
    model.double().float()


def view_the_data_in_another_order(model, _):
    model[0].weight.data = model[0].weight.data.contiguous().as_strided((6, 4), (1, 6))


def flatten_the_parameters(model, _):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())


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
        fail_and_keep_the_gradient,
        fail_in_the_backward_pass,
        fail_and_reset_the_module,
        fail_in_a_later_pass,
        fail_in_a_later_pass_and_reset_the_module,
        fail_and_step,
        fail_in_a_parameters_hook,
        clamp_the_sum_in_a_hook,
        drop_a_gradient_in_a_hook,
        mask_in_a_hook_of_the_accumulator,
        keep_zero_gradients,
        measure_the_norm_between_passes,
        share_the_memory,
        convert_and_convert_back,
        view_the_data_in_another_order,
        flatten_the_parameters,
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
    send = optimizer._gradients._add
    monkeypatch.setattr(
        optimizer._gradients, "_add", lambda unit, values: (events.append(unit), send(unit, values))
    )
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
    ZeroAdamW(model).step()
    assert torch.equal(view, model[0].weight), "the view follows under the next optimizer too"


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
    model[2].bias.data = model[0].bias.data[1:3]
    for call in (optimizer.step, lambda: ZeroAdamW(model)):
        with pytest.raises(zrun.Error, match="share their data"):
            call()


def widen(model, _):
    model.float()


def add_to_a_clipped_gradient(model, optimizer):
    backward(model)
    optimizer.clip_grad_norm_(1e-3)


def take_a_parameter_out_of_its_group(_, optimizer):
    optimizer.param_groups[0]["params"].pop()


def reset_the_moments(_, optimizer):
    optimizer.state.clear()


def replace_the_moments(_, optimizer):
    optimizer.state = {}


@pytest.mark.parametrize(
    ("habit", "words"),
    [
        (widen, "convert it back"),
        (lambda model, _: model.double(), "float64"),
        (add_to_a_clipped_gradient, "clip once"),
        (take_a_parameter_out_of_its_group, "has left its group"),
        (reset_the_moments, "make a new optimizer"),
        (replace_the_moments, "make a new optimizer"),
    ],
)
def test_a_habit_that_cannot_have_its_effect_is_refused(habit, words):
    model = network().bfloat16()
    optimizer = ZeroAdamW(model)

    def train(habit):
        habit(model, optimizer)
        backward(model)
        optimizer.step()

    train(lambda *_: None)
    with pytest.raises(zrun.Error, match=words):
        train(habit)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_type_at_the_first_step_counts(dtype):
    ours, theirs = network().bfloat16(), network().bfloat16()
    optimizer = ZeroAdamW(ours, lr=1e-3)
    reference = torch.optim.AdamW(theirs.parameters(), lr=1e-3)
    for model, stepper in ((ours.to(dtype), optimizer), (theirs.float(), reference)):
        for _ in range(3):
            sum(parameter.sum() for parameter in model.parameters()).backward()
            stepper.step()
            stepper.zero_grad()
    assert_same_weights(ours, theirs.to(dtype), 1e-6)


def test_views_of_the_weights_see_what_they_would_with_torch():
    seen = []
    for make in (ZeroAdamW, lambda model, lr: torch.optim.AdamW(model.parameters(), lr)):
        model = network()
        from_before = model[0].weight.detach()
        optimizer = make(model, lr=0.1)
        of_replaced_data = model[2].weight.detach()
        model[2].weight.data = replacement = torch.ones(2, 6)
        for _ in range(2):
            backward(model)
            optimizer.step()
            optimizer.zero_grad()
        seen.append([from_before, of_replaced_data, replacement, *model.state_dict().values()])
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("is_shared_first", [False, True])
def test_another_process_sees_the_updates_of_a_shared_model(is_shared_first):
    model = network().share_memory() if is_shared_first else network()
    optimizer = ZeroAdamW(model, lr=0.1)
    storage = model[0].weight.untyped_storage()
    # This maps the memory a second time, as the process that receives a model does.
    mapped = torch.UntypedStorage._new_shared_fd_cpu(*storage._share_fd_cpu_())
    address = storage.data_ptr()
    del storage
    backward(model)
    optimizer.step()
    assert model[0].weight.data_ptr() == address
    assert torch.equal(torch.empty(0).set_(mapped).view(6, 4), model[0].weight)
    assert not torch.equal(model[0].weight, network()[0].weight)


@pytest.mark.parametrize("resets", [False, True])
def test_a_failure_inside_reentrant_checkpointing_has_torchs_effect(twins, resets):
    def checkpointed_backward(model):
        hidden = INPUTS.clone().requires_grad_()
        for layer in model:
            hidden = torch.utils.checkpoint.checkpoint(layer, hidden, use_reentrant=True)
        hidden.square().sum().backward()

    for model, optimizer in twins:
        for layer in (model[0], model[2]):
            backward(model, 3)
            with layer.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                checkpointed_backward(model)
            if resets:
                model.zero_grad()
            checkpointed_backward(model)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(twins[0][0], twins[1][0])


@pytest.mark.filterwarnings("error")
def test_a_model_can_be_pickled_in_the_middle_of_a_step(twins, tmp_path):
    model, _ = twins[0]
    backward(model)
    torch.save(model, tmp_path / "model.pt")
    assert_same_weights(torch.load(tmp_path / "model.pt", weights_only=False), model, 0)


def test_a_second_clipping_sees_the_first(twins):
    (ours, optimizer), (theirs, _) = twins
    backward(ours)
    backward(theirs)
    for limit in (0.5, 2.0, 0.1):
        want = nn.utils.clip_grad_norm_(theirs.parameters(), limit)
        torch.testing.assert_close(optimizer.clip_grad_norm_(limit), want)
