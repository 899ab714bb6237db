"""nemotron-nas against a reference, and a whole LoRA job on it as an axolotl user writes one."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_model import turns, write_chat_model
from harness import Job, logged, random_rows, read_state, relative_error, write_rows
from nemotron_reference import CONFIG, VOCABULARY, Nemotron
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (5, {"zero_stage": 3, "gradient_checkpointing": True, "activation_offloading": True}),
        (2, {"zero_stage": 0}),
        (2, {"zero_stage": 1, "sample_packing": True}),
    ],
)
def test_the_loss_and_gradients_equal_the_references(tmp_path, ranks, options):
    model, rows = Nemotron(), random_rows(7, VOCABULARY, 20)
    loss = model(rows)
    loss.backward()
    source = {"path": write_rows(tmp_path / "rows.jsonl", rows)}
    job = Job(
        tmp_path, base_model=model.save(tmp_path / "model"), datasets=[source], bf16=False, max_grad_norm=0
    )
    output = job.train(ranks, global_batch_size=7, sequence_len=20, **options)
    assert logged(output, "loss") == pytest.approx([loss.item()], rel=1e-5)
    state = read_state(output / "checkpoint-1")
    assert len(state) == 2 * len(model.state_dict())
    for name, weight in model.named_parameters():
        assert relative_error(10 * state[f"exp_avg.{name}"], weight.grad.numpy()) < 1e-4, name
    assert {path.name for path in output.glob("*.py")} == {"modeling_decilm.py", "blocks.py"}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"window_length": 8}, "window_length 8 is not supported"), ({"n_heads_in_group": 3}, "a divisor of")],
)
def test_an_attention_that_zrun_lacks_is_refused(tmp_path, change, message):
    config = json.loads(json.dumps(CONFIG))
    config["block_configs"][0]["attention"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert message in Job(tmp_path, base_model=".").launch(1, "plan").stderr


DATASET = """
  - path: {}
    type: chat_template
    split: "train[:250]"
    chat_template: tokenizer_default
    message_property_mappings:
      role: from
      content: value
    roles_to_train: []
    message_field_training: train
    train_on_eos: turn"""
FILES = ["a.jsonl", "b.json", "c.parquet", "d", "e.jsonl"]
JOB = f"""
base_model: model
trust_remote_code: true
bf16: true
tf32: true
flash_attention: true
gradient_checkpointing: true
datasets:{"".join(DATASET.format(name) for name in FILES)}
chat_template: jinja
chat_template_jinja: |
  {{{{- bos_token }}}}
  {{%- for message in messages %}}
    {{%- set text = message.content.split('</think>')[-1].lstrip() if not loop.last else message.content %}}
    {{{{- '<|im_start|>' ~ message.role[0] + text | trim + '<|im_end|>' }}}}
  {{%- endfor %}}
  {{%- if add_generation_prompt %}}<|im_start|>a{{% endif %}}
train_on_inputs: false
shuffle_merged_datasets: true
val_set_size: 0
seed: 42
sequence_len: 5120
micro_batch_size: 1
gradient_accumulation_steps: 16
num_epochs: 3
sample_packing: true
pad_to_sequence_len: true
sample_packing_bin_size: 200
sample_packing_group_size: 100000
adapter: lora
lora_r: 32
lora_alpha: 64
lora_dropout: 0
lora_target_linear: true
loraplus_lr_ratio: 16
merge_method: memory_efficient
optimizer: paged_adamw_8bit
learning_rate: 1.25e-5
lr_scheduler: constant_with_warmup
warmup_ratio: 0.05
weight_decay: 0
max_grad_norm: 1
output_dir: out
logging_steps: 1
save_strategy: "no"
save_only_model: false
use_tensorboard: true

base_model_config: model
tokenizer_config: model
batch_size: 32
context_parallel_size: 1
dataloader_num_workers: 2
gradient_checkpointing_kwargs: {{use_reentrant: true}}
eval_strategy: steps
load_in_4bit: false
plugins: [axolotl.integrations.liger.LigerPlugin]
loraplus_lr_embedding: 1.0e-06
special_tokens: {{pad_token: "</s>"}}
trl: {{log_completions: false}}
wandb_project:
"""


def write_datasets(folder):
    generator = random.Random(0)

    def rows(count):
        chats = (turns(str(generator.randrange(99)), "yes") for _ in range(count))
        return [
            {
                "messages": [
                    {"from": "human", "value": ask["content"], "train": False},
                    {"from": "gpt", "value": answer["content"], "train": True},
                ]
            }
            for ask, answer in chats
        ]

    write_rows(folder / "a.jsonl", rows(260))
    (folder / "b.json").write_text(json.dumps(rows(20)))
    pq.write_table(pa.Table.from_pylist(rows(20)), folder / "c.parquet")
    (folder / "d").mkdir()
    write_rows(folder / "d" / "train.jsonl", rows(20))
    write_rows(folder / "e.jsonl", rows(20))


def test_a_whole_job_trains_and_merges(tmp_path):
    write_chat_model(tmp_path / "model")
    model = Nemotron()
    model.save(tmp_path / "model")
    write_datasets(tmp_path)
    (tmp_path / "train.cfg").write_text(JOB)
    job = Job(tmp_path)
    samples = job.samples()
    assert len(samples) == 330
    result = job.launch(2)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("no effect") == 1
    assert "optimizer state int8" in result.stderr
    output = tmp_path / "out"
    assert logged(output, "tokens/trainable") == [4 * 330 * epoch for epoch in (1, 2, 3)]
    assert logged(output, "learning_rate") == [1.25e-5] * 3
    assert list(output.glob("runs/*/events.out.tfevents.*"))
    assert "</think>" in (output / "chat_template.jinja").read_text()

    before = model(samples[:20]).item()
    config = LoraConfig.from_pretrained(output)
    config.task_type = None  # The reference cannot generate.
    adapted = PeftModel.from_pretrained(model, output, config=config)
    after = adapted(samples[:20]).item()
    assert after < before
    assert job.launch(1, "merge").returncode == 0
    merged = Nemotron()
    merged.load_state_dict(load_file(output / "merged" / "model.safetensors"))
    assert merged(samples[:20]).item() == pytest.approx(after, rel=1e-6)
    assert (output / "merged" / "modeling_decilm.py").exists()
    assert not (tmp_path / "executed").exists()
