"""The library's Model against transformers and PyTorch's autograd, and the GSPO example."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import MODELS, MPIRUN, TINY_LLAMA, ZRUN, read_state, relative_error, run
from nemotron_reference import Nemotron
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

BUILD = Path(ZRUN).parents[1]
# Each model's stage, and whether it uses gradient checkpointing.
FAMILIES = {
    "llama": (1, True),
    "llama-tied": (2, False),
    "mistral": (3, True),
    "olmo2": (0, False),
    "qwen2": (1, True),
    "qwen3": (2, False),
    "nemotron": (3, True),
}
NEW_TOKENS = 24
GROUP = 4


def output_of(ranks, program, *words, folder):
    launcher = [MPIRUN, "-np", str(ranks)] if ranks > 1 else []
    result = run([*launcher, BUILD / program, *map(str, words)], folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def logits_of(model, ids):
    return model.logits(ids) if isinstance(model, Nemotron) else model(torch.tensor([ids])).logits[0].float()


def log_probs_of(model, prompt, response):
    table = logits_of(model, prompt + response)[len(prompt) - 1 : -1].log_softmax(-1)
    return table[range(len(response)), response]


@torch.no_grad()
def greedy(model, prompt):
    if not isinstance(model, Nemotron):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
        return ids[0, len(prompt) :].tolist()
    ids = list(prompt)
    for _ in range(NEW_TOKENS):
        ids.append(model.logits(ids)[-1].argmax().item())
    return ids[len(prompt) :]


def gspo_loss(log_probs, old_log_probs, rewards):
    groups = torch.tensor(rewards).view(-1, GROUP)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    shifts = [(new - torch.tensor(old)).mean() for new, old in zip(log_probs, old_log_probs, strict=True)]
    ratios = torch.stack(shifts).exp()
    gains, clipped_gains = ratios * advantages, ratios.clamp(1 - 3e-4, 1 + 4e-4) * advantages
    assert 0 < (clipped_gains < gains).sum() < len(rewards) / 2
    return -torch.min(gains, clipped_gains).mean()


def with_adapter(folder):
    base = AutoModelForCausalLM.from_pretrained(MODELS / "llama", dtype=torch.float32)
    return PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def make_case(folder, family, stage, recompute):
    if family == "nemotron":
        model = Nemotron()
        source = model.save(folder / "nemotron")
    elif family == "llama-lora":
        source = MODELS / "llama"
        model = with_adapter(MODELS / family)
    else:
        source = MODELS / family
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    generator = random.Random(family)

    def tokens(count):
        return [generator.randrange(3, 90) for _ in range(count)]

    shared = tokens(9)
    sequences = [
        (tokens(generator.randint(1, 15)), tokens(generator.randint(1, 25))) for _ in range(2 * GROUP)
    ]
    log_probs = [log_probs_of(model, *sequence) for sequence in sequences]
    # Ratios inside the clipping range, and beyond each end of it, for advantages of each sign.
    shifts = [0, 1e-4, 0.05, 0.05, -0.05, -0.05, -1e-4, 0]
    request = {
        "model": str(source),
        "output": str(folder / f"{family}-out"),
        "stage": stage,
        "bf16": False,
        "gradient_checkpointing": recompute,
        "sequence_len": 40,
        "prompts": [shared, shared, tokens(1), tokens(16), tokens(16), tokens(12), tokens(3)],
        "max_new_tokens": NEW_TOKENS,
        "sequences": sequences,
        "old_log_probs": [(own - shift).tolist() for own, shift in zip(log_probs, shifts, strict=True)],
        "rewards": [0.9, 0.2, 1.0, 0.0, 3.0, -1.0, 2.5, 0.5],
        "group_size": GROUP,
    }
    loss = gspo_loss(log_probs, request["old_log_probs"], request["rewards"])
    loss.backward()
    return SimpleNamespace(
        model=model, request=request, log_probs=torch.cat(log_probs).detach(), loss=loss.item()
    )


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gspo")
    cases = {family: make_case(folder, family, *settings) for family, settings in FAMILIES.items()}
    cases["lora"] = make_case(folder, "llama-lora", 3, True)
    cases["lora"].request["adapter"] = str(MODELS / "llama-lora")

    def vary(name, family, **changes):
        request = cases[family].request | {"output": str(folder / name)} | changes
        cases[name] = SimpleNamespace(**vars(cases[family]) | {"request": request})
        return request

    del vary("fresh", "llama", rewards=[1, 0] * 4, group_size=8)["old_log_probs"]
    del vary("bf16", "llama", rewards=[1, 0] * 4, group_size=8, bf16=True, stage=3)["old_log_probs"]
    (folder / "cases.json").write_text(json.dumps([case.request for case in cases.values()]))
    answers = json.loads(output_of(2, "test/use_model", "cases.json", folder=folder))
    for case, answer in zip(cases.values(), answers, strict=True):
        case.answer = SimpleNamespace(**answer)
        case.state = read_state(Path(answer["checkpoint"]))
        case.got_log_probs = torch.tensor([value for own in answer["log_probs"] for value in own])
    return cases


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_and_the_gspo_gradient_equal_those_of_pytorch(cases, family):
    case = cases[family]
    assert (case.got_log_probs - case.log_probs).abs().max() < 2e-5
    assert case.answer.loss == pytest.approx(case.loss, abs=1e-6)
    for name, parameter in case.model.named_parameters():
        assert relative_error(case.state[f"exp_avg.{name}"], parameter.grad.numpy()) < 1e-4, name


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_sampling_equals_generate(cases, family):
    case = cases[family]
    assert case.answer.responses == [greedy(case.model, prompt) for prompt in case.request["prompts"]]


def test_an_adapter_has_the_log_probabilities_and_the_gradient_of_peft_which_loads_its_checkpoint(cases):
    case = cases["lora"]
    assert (case.got_log_probs - case.log_probs).abs().max() < 2e-5
    trained = {
        name.replace(".default", ""): p for name, p in case.model.named_parameters() if p.requires_grad
    }
    assert len(case.state) == 2 * len(trained) > 0
    for name, parameter in trained.items():
        assert relative_error(case.state[f"exp_avg.{name}"], parameter.grad.numpy()) < 1e-4, name
    saved = with_adapter(case.answer.checkpoint)
    assert case.answer.responses == [greedy(saved, prompt) for prompt in case.request["prompts"]]


def test_some_greedy_responses_end_at_the_models_own_stop_token(cases):
    early = [ids for family in FAMILIES for ids in cases[family].answer.responses if len(ids) < NEW_TOKENS]
    assert early
    assert all(ids[-1] == 2 for ids in early)


def test_with_fresh_scores_the_loss_is_zero_and_its_gradient_is_not(cases):
    answer = cases["fresh"].answer
    assert answer.advantages == pytest.approx([0.93524, -0.93524] * 4, abs=5e-6)
    assert answer.loss == 0
    assert answer.gradient_norm > 0.1


def test_bf16_is_as_close_to_fp32_as_that_of_transformers(cases):
    case = cases["bf16"]
    narrow = AutoModelForCausalLM.from_pretrained(case.answer.checkpoint)
    assert narrow.dtype == torch.bfloat16
    log_probs = [log_probs_of(narrow, *sequence) for sequence in case.request["sequences"]]
    error = (torch.cat(log_probs) - case.log_probs).abs()
    assert (case.got_log_probs - case.log_probs).norm() < 1.5 * error.norm()

    sum(
        -gain * own.mean() / 8 for gain, own in zip(case.answer.advantages, log_probs, strict=True)
    ).backward()
    for name, parameter in narrow.named_parameters():
        want = cases["fresh"].state[f"exp_avg.{name}"]
        allowed = 2 * relative_error(parameter.grad.float().numpy(), want)
        assert relative_error(case.state[f"exp_avg.{name}"], want) < allowed, name

    # Rounding may decide between tokens that are nearly as likely, but between no others.
    for prompt, response in zip(case.request["prompts"], case.answer.responses, strict=True):
        logits = logits_of(case.model, prompt + response)[len(prompt) - 1 : -1]
        assert (logits.amax(-1) - logits[range(len(response)), response]).max() < 2 * error.max()


def test_the_example_raises_its_reward_and_transformers_sees_what_it_learnt(tmp_path):
    lines = output_of(2, "examples/gspo", TINY_LLAMA, "out", 10, folder=tmp_path).splitlines()
    lines += output_of(1, "examples/gspo", TINY_LLAMA, "out", 50, folder=tmp_path).splitlines()
    assert [int(line.split()[1]) for line in lines] == list(range(2, 51, 2))
    rewards = [float(line.split()[3]) for line in lines]
    assert rewards[0] < 0.2
    assert rewards[-1] > 0.4

    checkpoint = tmp_path / "out" / "checkpoint-50"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(checkpoint),
        AutoTokenizer.from_pretrained(checkpoint),
    )
    text = tokenizer.decode(greedy(model, tokenizer.encode("Go on:"))[:8])
    assert text.count("e") > 0.4 * len(text)
