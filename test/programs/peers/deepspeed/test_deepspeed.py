"""DeepSpeed's checkpoints in zrun, and zrun's exports in DeepSpeed itself."""

import collections
import datetime
import decimal
import functools
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from deepspeed_peer import deepspeed, on_ranks, start_engine, train_step, zero_to_fp32
from harness import MODELS, ROOT, ZRUN, Job, logged, read_tensors, relative_error, run, write_rows

FIXTURES = ROOT / "test" / "fixtures" / "deepspeed"
CASES = ["zero1-world5", "zero2-world5-tied", "zero3-world3-frozen"]
MOMENTS = ("exp_avg", "exp_avg_sq")
FROZEN = "model.layers.1.mlp.up_proj.weight"
# Named here, so that the ranks inherit the imports.
MODEL_CLASSES = {
    "llama": transformers.LlamaForCausalLM,
    "mistral": transformers.MistralForCausalLM,
    "olmo2": transformers.Olmo2ForCausalLM,
    "qwen2": transformers.Qwen2ForCausalLM,
    "qwen3": transformers.Qwen3ForCausalLM,
}

# Only the ranks compute in threads.
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded", "ignore::FutureWarning")


def zckpt(*words):
    return run([str(Path(ZRUN).with_name("zckpt")), *map(str, words)], ROOT)


def export(checkpoint, folder, kind, *options):
    result = zckpt("export", checkpoint, folder, "--format", kind, *options)
    assert result.returncode == 0, result.stderr
    return folder


def state_of(checkpoint, scratch):
    state = read_tensors(export(checkpoint, scratch / "state", "state") / "state.safetensors")
    shutil.rmtree(scratch / "state")
    return state


def weights_in(state):
    return {name: values for name, values in state.items() if not name.startswith(MOMENTS)}


def without_alias(weights, model_folder):
    if not json.loads((model_folder / "config.json").read_text())["tie_word_embeddings"]:
        return weights
    assert np.array_equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])
    return {name: values for name, values in weights.items() if name != "lm_head.weight"}


def assert_same_bits(got, want):
    assert sorted(got) == sorted(want)
    for name, values in want.items():
        assert (got[name].shape, got[name].tobytes()) == (values.shape, values.tobytes()), name


def error_of_update(got, want, start):
    """Weights barely move in two steps, so this compares how they moved."""
    moves = [np.concatenate([np.ravel(end[name] - start[name]) for name in start]) for end in (got, want)]
    return relative_error(*moves)


def build_model(folder, frozen=()):
    config = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager", use_cache=False)
    torch.manual_seed(0)
    model = MODEL_CLASSES[config.model_type](config).float()
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return model


def write_tokens(path, tokens):
    rows = np.reshape(tokens, (-1, np.shape(tokens)[-1])).tolist()
    return [{"path": write_rows(path, [{"input_ids": row, "labels": row} for row in rows])}]


class Fixture:
    def __init__(self, case):
        self.folder = FIXTURES / case
        self.weights = without_alias(read_tensors(self.folder / "expected_fp32.safetensors"), self.folder)
        self.moments = read_tensors(self.folder / "expected_adam.safetensors")
        self.frozen = [name for name in self.weights if f"exp_avg.{name}" not in self.moments]
        self.config = json.loads((self.folder / "ds_config.json").read_text())
        trace = json.loads((self.folder / "trace.json").read_text())
        self.later_steps = trace["steps"][3:]
        self.tokens = np.array(trace["tokens"])  # [step, micro-step, rank, row, position]
        self.ranks = self.tokens.shape[2]

    def continue_in_deepspeed(self, checkpoint, output, **zero_options):
        """Takes the trace's last two steps, and returns their losses and the weights."""

        def work(rank):
            config = self.config | {"zero_optimization": self.config["zero_optimization"] | zero_options}
            engine = start_engine(build_model(self.folder, self.frozen), config)
            assert engine.load_checkpoint(checkpoint)[0]
            losses = [train_step(engine, step[:, rank]) for step in self.tokens[3:]]
            engine.save_checkpoint(output)
            return losses

        return on_ranks(self.ranks, work)[0], zero_to_fp32(output)


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    fixture = Fixture(request.param)
    output = tmp_path_factory.mktemp("continued")
    fixture.later_losses, fixture.final_weights = fixture.continue_in_deepspeed(fixture.folder, output)
    return fixture


def test_a_fixture_imports_bit_for_bit(saved, tmp_path):
    zeros = {
        f"{kind}.{name}": np.zeros_like(saved.weights[name]) for name in saved.frozen for kind in MOMENTS
    }
    assert_same_bits(state_of(saved.folder, tmp_path), saved.weights | saved.moments | zeros)


def test_zrun_continues_a_fixture_along_its_trace(saved, tmp_path):
    job = Job(
        tmp_path,
        base_model=saved.folder,
        resume_from_checkpoint=saved.folder,
        deepspeed=saved.folder / "ds_config.json",
        datasets=write_tokens(tmp_path / "rows.jsonl", saved.tokens),
        shuffle_merged_datasets=False,
        learning_rate=saved.config["optimizer"]["params"]["lr"],
        optimizer_state="fp32",
        max_steps=5,
    )
    output = job.train(2)
    assert logged(output, "step")[:2] == [4, 5]
    for key, traced, tolerance in (
        ("learning_rate", "lr", 1e-9),
        ("loss", "loss", 1e-4),
        ("grad_norm", "grad_norm", 0.01),
    ):
        assert logged(output, key) == pytest.approx(
            [step[traced] for step in saved.later_steps], rel=tolerance
        )
    weights = weights_in(state_of(output / "checkpoint-5", tmp_path))
    assert error_of_update(weights, saved.final_weights, saved.weights) < 0.02
    for name in saved.frozen:
        assert np.array_equal(weights[name], saved.weights[name])


def test_deepspeed_continues_from_the_export_of_a_fixture_as_from_the_fixture(saved, tmp_path):
    exported = export(saved.folder, tmp_path / "export", "deepspeed")
    assert_same_bits(without_alias(zero_to_fp32(exported), saved.folder), saved.weights)
    losses, weights = saved.continue_in_deepspeed(exported, tmp_path / "continued", sub_group_size=10**9)
    assert losses == saved.later_losses
    assert losses == pytest.approx([step["loss"] for step in saved.later_steps], rel=1e-4)
    assert error_of_update(weights, saved.final_weights, saved.weights) < 1e-5


@pytest.mark.parametrize(
    ("family", "stage", "ranks", "bf16"),
    [
        ("llama", 1, 2, False),
        ("llama-tied", 2, 3, True),
        ("llama-tied", 3, 2, False),
        ("mistral", 2, 1, False),
        ("olmo2", 2, 2, False),
        ("qwen2", 3, 3, False),
        ("qwen3", 2, 3, False),
        ("qwen3", 3, 2, True),
    ],
)
def test_deepspeed_continues_a_run_of_zrun(tmp_path, family, stage, ranks, bf16):
    model = MODELS / family
    tokens = np.random.default_rng(0).integers(2, 50, (4, 6, 12))  # [step, row, position]
    output = Job(
        tmp_path,
        base_model=model,
        datasets=write_tokens(tmp_path / "rows.jsonl", tokens),
        shuffle_merged_datasets=False,
        global_batch_size=6,
        bf16=bf16,
        optimizer_state="fp32",
        lr_scheduler="linear",
        warmup_steps=0,
        weight_decay=0.5,
        adam_beta2=0.9,
        max_steps=4,
        save_steps=2,
    ).train()
    exported = export(
        output / "checkpoint-2", tmp_path / "export", "deepspeed", "--stage", stage, "--ranks", ranks
    )
    start = weights_in(state_of(output / "checkpoint-2", tmp_path))
    assert_same_bits(without_alias(zero_to_fp32(exported), model), start)
    for path in exported.glob("global_step2/*.pt"):
        assert path.name.startswith("bf16_") == (bf16 and "optim" in path.name)
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None

    def work(rank):
        config = {
            "train_micro_batch_size_per_gpu": 6 // ranks,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": bf16},
            "zero_optimization": {"stage": stage},
        }
        schedule = functools.partial(
            transformers.get_linear_schedule_with_warmup, num_warmup_steps=0, num_training_steps=4
        )
        engine = start_engine(build_model(model), config, lr_scheduler=schedule)
        assert engine.load_checkpoint(exported)[0]
        assert (engine.global_steps, engine.global_samples) == (2, 12)
        losses = [train_step(engine, [step[rank::ranks]]) for step in tokens[2:]]
        engine.save_checkpoint(tmp_path / "continued")
        return losses

    assert on_ranks(ranks, work)[0] == pytest.approx(logged(output, "loss")[2:], rel=3e-3 if bf16 else 1e-5)
    weights = weights_in(state_of(tmp_path / "continued", tmp_path))
    assert_same_bits(weights, without_alias(zero_to_fp32(tmp_path / "continued"), model))
    own = weights_in(state_of(output / "checkpoint-4", tmp_path))
    assert error_of_update(weights, own, start) < (0.1 if bf16 else 1e-3)


BF16 = {"bf16": {"enabled": True}}
RUNS = {
    "round robin": (2, BF16, {"round_robin_gradients": True}),
    "stage 1": (1, BF16, {}),
    "fp32 gradients": (1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, {}),
    "fp16": (2, {"fp16": {"enabled": True, "initial_scale_power": 4}}, {}),
    "a sub-group for each tensor": (3, {}, {"sub_group_size": 0}),
}


@pytest.mark.parametrize("variant", RUNS)
def test_other_runs_of_deepspeed_are_read_before_and_after_their_first_step(tmp_path, variant):
    stage, config, zero_options = RUNS[variant]
    tokens = np.random.default_rng(0).integers(2, 50, (3, 2, 12))

    def work(rank):
        if variant == "fp16":  # DeepSpeed asks for instructions that only make it faster.
            deepspeed.get_accelerator().is_fp16_supported = lambda: True
        model = build_model(MODELS / "llama-tied", [FROZEN])
        model.register_buffer("not_a_parameter", torch.ones(3))
        engine = start_engine(model, config | {"zero_optimization": {"stage": stage} | zero_options})
        engine.save_checkpoint(tmp_path / "untrained")
        train_step(engine, [tokens[rank]])
        engine.save_checkpoint(tmp_path / "trained")

    on_ranks(3, work)
    untrained = state_of(tmp_path / "untrained", tmp_path)
    assert not any(values.any() for name, values in untrained.items() if name.startswith(MOMENTS))
    state = state_of(tmp_path / "trained", tmp_path)
    initial = dict(build_model(MODELS / "llama-tied").named_parameters())
    assert sorted(weights_in(state)) == sorted(initial)
    for name, values in weights_in(untrained).items():
        assert values == pytest.approx(initial[name].detach().numpy(), rel=2**-8, abs=1e-7), name
    assert np.array_equal(state[FROZEN], untrained[FROZEN])
    # Adam's first step follows from the moments, so each must be in its weight's place.
    for name, values in weights_in(state).items():
        mean, square = state[f"exp_avg.{name}"] / 0.1, state[f"exp_avg_sq.{name}"] / 0.001
        decay = 0.1 if values.ndim == 2 and name != FROZEN else 0
        stepped = untrained[name] * (1 - 1e-3 * decay) - 1e-3 * mean / (np.sqrt(square) + 1e-8)
        assert values == pytest.approx(stepped, abs=1e-6), name
        assert mean.any() == (name != FROZEN)


def test_another_optimizer_is_refused(tmp_path):
    def work(_rank):
        model = build_model(MODELS / "llama")
        config = {"zero_allow_untested_optimizer": True, "zero_optimization": {"stage": 2}}
        engine = start_engine(model, config, optimizer=torch.optim.SGD(model.parameters(), momentum=0.9))
        train_step(engine, [[[1, 2, 3]]])
        engine.save_checkpoint(tmp_path)

    on_ranks(1, work)
    result = zckpt("inspect", tmp_path)
    assert result.returncode == 2
    assert "another optimizer than Adam" in result.stderr


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_client_state_may_hold_anything_and_nothing_in_it_runs(tmp_path, protocol):
    original = FIXTURES / "zero2-world5-tied"
    folder = shutil.copytree(original, tmp_path / "run")
    path = folder / "global_step3" / "mp_rank_00_model_states.pt"
    cycle = [collections.defaultdict(list, a=[1])]
    cycle.append((cycle,))
    client_state = {
        "call": LeavesATrace(tmp_path / "trace"),
        "cycle": cycle[1],
        "numbers": [2**200, -(2**40), 1j, float("nan"), decimal.Decimal("1.5"), range(9)],
        "containers": [
            b"\0" * 300,
            bytearray(3),
            {1},
            frozenset({2}),
            collections.deque([3]),
            {(1, 2): "ü\n"},
        ],
        "arrays": [np.arange(5), np.random.default_rng(0), torch.get_rng_state(), torch.ones(2, 3).T],
        "objects": [datetime.datetime(2020, 1, 1), Path("x"), torch.nn.Linear(2, 2), torch.float16],
    }
    torch.save(torch.load(path, weights_only=False) | client_state, path, pickle_protocol=protocol)
    result = zckpt("diff", original, folder)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not (tmp_path / "trace").exists()


def test_an_export_for_one_group_in_sub_groups_of_one_tensor(tmp_path):
    model = MODELS / "qwen2"
    tokens = np.random.default_rng(0).integers(2, 50, (3, 2, 12))
    settings = {"shuffle_merged_datasets": False, "bf16": False, "lr_scheduler": "constant", "save_steps": 1}
    rows = write_tokens(tmp_path / "rows.jsonl", tokens)
    output = Job(tmp_path, base_model=model, datasets=rows, global_batch_size=2, **settings).train()
    options = ["--stage", 3, "--ranks", 2, "--single-group", "--sub-group-size", 0]
    exported = export(output / "checkpoint-1", tmp_path / "export", "deepspeed", *options)

    def work(rank):
        module = build_model(model)
        config = {"zero_optimization": {"stage": 3, "sub_group_size": 0}}
        engine = start_engine(module, config, list(module.parameters()))
        assert engine.load_checkpoint(exported)[0]
        return [train_step(engine, [step[rank::2]]) for step in tokens[1:]]

    assert on_ranks(2, work)[0] == pytest.approx(logged(output, "loss")[1:], rel=1e-5)
