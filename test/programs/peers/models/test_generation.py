"""zrun generate, generate_samples and early stopping against transformers and PEFT."""

import json
import re

import pytest
import torch
from chat_model import Chat, turns
from overfitting import LORA, evaluations, overfitting_job, state_of
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_callback import EarlyStoppingCallback, TrainerState

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ mark }}{{ m.role }}: {{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}{{ mark }}assistant: {% endif %}"
)


def trained_chat(folder, family, **keys):
    job = Chat(
        folder,
        [turns(f"{number}?", f"{number + 1}.") for number in range(8)],
        tokenizer={"chat_template": "the base model's"},
        chat_template_jinja=TEMPLATE,
        chat_template_kwargs={"mark": "#"},
        eot_tokens=["<|eot_id|>"],
        reinit_weights=False,
        bf16=False,
        sequence_len=64,
        max_steps=4,
        save_steps=2,
        **keys,
    )
    sizes = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    window = {"sliding_window": 16} if family == "mistral" else {}
    config = AutoConfig.for_model(family, initializer_range=0.3, eos_token_id=259, **sizes, **heads, **window)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    job.train()
    return job


def load(folder, base):
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder)
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)


def greedy(model, prompt, count, stops):
    ids = model.generate(
        input_ids=torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=stops
    )
    return ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("family", "keys", "source", "ranks"),
    [("llama", {}, "out", 1), ("mistral", LORA, "out", 2), ("qwen3", LORA, "out/checkpoint-2", 1)],
)
def test_a_greedy_chat_has_the_tokens_of_transformers(tmp_path, family, keys, source, ranks):
    job = trained_chat(tmp_path, family, **keys)
    questions = ["3?", "Und was kommt nach der Vier? 四"]
    words = [
        "--model",
        source,
        "--chat",
        "--system",
        "Count.",
        "--json",
        "--max-new-tokens=40",
        "--zero_stage=3",
    ]
    result = job.launch(ranks, "generate", *words, *(f"--prompt={text}" for text in questions))
    assert result.returncode == 0, result.stderr

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / source)
    model = load(tmp_path / source, tmp_path / "model")
    stops = json.loads((tmp_path / source / "generation_config.json").read_text())["eos_token_id"]
    messages = [{"role": "system", "content": "Count."}]
    for question, line in zip(questions, result.stdout.splitlines(), strict=True):
        response = json.loads(line)
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert response["prompt_token_ids"] == prompt
        assert response["token_ids"] == greedy(model, prompt, 40, stops)
        assert response["text"] == tokenizer.decode(response["token_ids"], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": response["text"]})


def test_greedy_samples_and_the_test_loss_are_those_of_transformers(tmp_path):
    keys = {"generate_samples": True, "generation_temperature": 0, "generation_max_new_tokens": 6}
    result = overfitting_job(tmp_path, bf16=False, max_steps=3, **keys).launch()
    assert result.returncode == 0, result.stderr
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    samples = re.findall(r"at step 3\n  prompt: +(.*)\n  generated: (.*)", result.stderr)
    assert len(samples) == 3
    for prompt, generated in samples:
        assert json.loads(generated) == greedy(model, json.loads(prompt), 6, [2])

    rows = [json.loads(line) for line in (tmp_path / "test.jsonl").read_text().splitlines()]
    counts = [sum(label >= 0 for label in row["labels"][1:]) for row in rows]
    losses = [model(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss.item() for row in rows]
    mean = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert evaluations(tmp_path / "out")[3] == pytest.approx(mean, rel=1e-5)


@pytest.mark.parametrize("greater_is_better", [False, True])
def test_given_the_same_losses_the_trainer_of_transformers_stops_at_the_same_step(
    tmp_path, greater_is_better
):
    keys = {"eval_steps": 2, "save_steps": 2, "greater_is_better": greater_is_better, "save_total_limit": 3}
    job = overfitting_job(tmp_path, **keys)
    losses = evaluations(job.train(output_dir="whole"))
    out = job.train(early_stopping_patience=3)

    class Replay(Trainer):
        def evaluate(self, *_args, **_options):
            metrics = {"eval_loss": losses[self.state.global_step]}
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    arguments = TrainingArguments(
        tmp_path / "peer",
        max_steps=30,
        eval_strategy="steps",
        eval_on_start=True,
        load_best_model_at_end=True,
        use_cpu=True,
        **keys,
    )
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
    model = AutoModelForCausalLM.from_pretrained(out)
    peer = Replay(
        model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[EarlyStoppingCallback(3)]
    )
    peer.train()

    ours = TrainerState.load_from_json(out / "trainer_state.json")
    assert ours.global_step == peer.state.global_step < 30
    assert (ours.best_global_step, ours.best_metric) == (peer.state.best_global_step, peer.state.best_metric)
    assert str(tmp_path / "peer" / state_of(out)["best_model_checkpoint"]) == peer.state.best_model_checkpoint
    assert {path.name for path in out.glob("checkpoint-*")} == {
        path.name for path in (tmp_path / "peer").glob("checkpoint-*")
    }
