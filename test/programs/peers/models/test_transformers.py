"""Live comparisons with transformers, for what the golden cases leave out."""

import json

import pytest
import torch
import transformers
from harness import (
    MODELS,
    PROSE,
    TINY_LLAMA,
    Job,
    logged,
    random_rows,
    read_state,
    read_tensors,
    relative_error,
    write_model_config,
    write_rows,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SIZES = {
    "vocab_size": 211,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": 2,
}
VARIANTS = {
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "pad_token_id": 5, "tie_word_embeddings": True},
    ),
    "linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}},
    ),
    "qwen2 with some windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "qwen3 with biases": ("qwen3", {"attention_bias": True, "head_dim": 12}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "olmo2 with grouped heads": ("olmo2", {"attention_bias": True}),
    "a head in several chunks": ("llama", {"vocab_size": 70_001}),
}


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def mean_loss(model, rows):
    targets = sum(label >= 0 for row in rows for label in row["labels"][1:])
    batches = [{key: torch.tensor([values]) for key, values in row.items()} for row in rows]
    return sum(model(**batch, num_items_in_batch=targets).loss for batch in batches)


def check_first_step(folder, model, ranks=2):
    rows = random_rows(4, SIZES["vocab_size"], 400)
    job = Job(
        folder,
        base_model="model",
        datasets=[{"path": write_rows(folder / "rows.jsonl", rows)}],
        bf16=False,
        micro_batch_size=2,
        global_batch_size=4,
        max_grad_norm=0,
        adam_beta1=0,
        zero_stage=3,
    )
    output = job.train(ranks)
    loss = mean_loss(model, rows)
    loss.backward()
    assert logged(output, "loss") == pytest.approx([loss.item()], rel=1e-5)
    state = read_state(output / "checkpoint-1")
    for name, parameter in model.named_parameters():
        assert relative_error(state[f"exp_avg.{name}"], parameter.grad.numpy()) < 1e-4, name


def random_model(model_type, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | options))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_model_options_on_long_rows(tmp_path, variant):
    model_type, options = VARIANTS[variant]
    random_model(model_type, **options).save_pretrained(tmp_path / "model")
    check_first_step(tmp_path, load(tmp_path / "model"))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "olmo2"])
def test_keys_that_a_config_leaves_out_have_the_defaults_of_transformers(tmp_path, model_type):
    random_model(model_type).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type}))
    check_first_step(tmp_path, load(tmp_path / "model"), ranks=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_in_many_files_of_a_narrow_type(tmp_path, dtype):
    random_model("llama").to(dtype).save_pretrained(tmp_path / "model", max_shard_size="20KB")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    check_first_step(tmp_path, load(tmp_path / "model"), ranks=3)


@pytest.mark.parametrize("case", ["llama", "llama-tied", "qwen2", "qwen3", "mistral", "olmo2"])
def test_the_model_and_its_checkpoints_load_and_give_the_logged_evaluation_loss(tmp_path, case):
    rows = random_rows(15, 90, 20)
    job = Job(
        tmp_path,
        base_model=MODELS / case,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", rows)}],
        bf16=False,
        val_set_size=7,
        shuffle_merged_datasets=False,
        micro_batch_size=2,
        max_steps=2,
        eval_steps=1,
        save_steps=1,
    )
    output = job.train(3, zero_stage=3)
    want = [
        mean_loss(load(folder), rows[-7:]).item()
        for folder in (MODELS / case, output / "checkpoint-1", output)
    ]
    assert logged(output, "eval_loss") == pytest.approx(want, rel=1e-5)
    assert transformers.TrainerState.load_from_json(output / "trainer_state.json").global_step == 2


@pytest.mark.parametrize("kind", ["cosine", "linear", "constant", "constant_with_warmup"])
def test_schedules_equal_those_of_transformers_to_the_last_bit(tmp_path, kind):
    job = Job(
        tmp_path,
        base_model=MODELS / "llama",
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(3, 90, 4))}],
        lr_scheduler=kind,
        warmup_steps=7,
        max_steps=41,
        save_strategy="no",
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    schedule = transformers.get_scheduler(kind, optimizer, num_warmup_steps=7, num_training_steps=41)
    assert logged(job.train(), "learning_rate") == [1e-3 * schedule.lr_lambdas[0](step) for step in range(41)]


def test_weights_from_scratch_are_drawn_as_transformers_draws_them(tmp_path):
    model = write_model_config(
        tmp_path / "model", attention_bias=True, pad_token_id=7, initializer_range=0.05
    )
    job = Job(
        tmp_path,
        base_model=model,
        reinit_weights=True,
        learning_rate=0,
        max_steps=1,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(3, 90, 4))}],
    )
    got = read_tensors(job.train(3) / "model.safetensors")
    torch.manual_seed(0)
    for name, want in AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).named_parameters():
        assert (got[name].mean(), got[name].std()) == pytest.approx(
            (want.mean().item(), want.std().item()), abs=2e-3
        )
    assert not got["model.embed_tokens.weight"][7].any()
    assert len({values.tobytes() for values in got.values() if values.ndim == 2}) == 1 + 7 * 4


def test_transformers_recites_what_a_bf16_run_learnt_from_text(tmp_path):
    text = " ".join(PROSE.read_text().split()[:24])
    (tmp_path / "text.txt").write_text(text)
    job = Job(
        tmp_path,
        base_model=TINY_LLAMA,
        reinit_weights=True,
        datasets=[{"path": "text.txt", "type": "completion"}],
        max_steps=120,
        learning_rate=3e-3,
        save_strategy="no",
    )
    output = job.train()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(output), AutoTokenizer.from_pretrained(output)
    assert model.dtype == torch.bfloat16
    generated = model.generate(
        **tokenizer("Apache License", return_tensors="pt"), max_new_tokens=200, do_sample=False
    )
    assert tokenizer.decode(generated[0]) == text + "<|endoftext|>"
