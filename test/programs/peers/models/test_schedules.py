"""The logged learning rates are those of transformers' schedulers, to the last bit."""

import math
import random

import pytest
import torch
import transformers
from harness import logged, small_job

PEAK = 1e-3


def rates_of_transformers(name, warmup, total, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=PEAK)
    scheduler = transformers.get_scheduler(name, optimizer, warmup, total, arguments)
    rates = []
    for _ in range(total):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


def rates_of_zrun(folder, warmup, total, **keys):
    job = small_job(
        folder, max_steps=total, warmup_steps=warmup, save_steps=total, learning_rate=PEAK, **keys
    )
    return logged(job.train(), "learning_rate")


def draw_schedule(generator):
    ramps = ["linear", "cosine", "1-sqrt"]
    options = {
        "num_stable_steps": generator.randrange(8),
        "warmup_type": generator.choice(ramps),
        "decay_type": generator.choice(ramps),
        "min_lr_ratio": generator.random(),
        "num_cycles": generator.uniform(0.2, 2),
    }
    chosen = {key: value for key, value in options.items() if generator.random() < 0.6}
    return "warmup_stable_decay", {"num_decay_steps": generator.randrange(22), **chosen}


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cosine", {"num_cycles": 1.3}),
        ("cosine_with_min_lr", {"min_lr": 3e-5}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.2, "num_cycles": 0.7}),
        *(draw_schedule(random.Random(seed)) for seed in range(12)),
    ],
)
def test_a_scheduler_with_arguments(tmp_path, name, arguments):
    got = rates_of_zrun(tmp_path, 5, 20, lr_scheduler=name, lr_scheduler_kwargs=arguments)
    assert got == rates_of_transformers(name, 5, 20, arguments)


@pytest.mark.parametrize("share", [None, 0.63, 1])
def test_axolotls_cosine_reaches_its_minimum_and_stays(tmp_path, share):
    got = rates_of_zrun(tmp_path, 3, 20, cosine_min_lr_ratio=0.1, cosine_constant_lr_ratio=share)
    end = math.floor(20 * (share or 1))
    decay = rates_of_transformers("cosine_with_min_lr", 3, end, {"min_lr_rate": 0.1})
    assert got == decay + [PEAK * 0.1] * (20 - end)
