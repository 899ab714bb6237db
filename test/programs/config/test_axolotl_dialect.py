"""FSDP, fp16, optim_args and the keys that nobody reads, as configs from other trainers have them."""

import json
import random
import re
import string

import pytest
from harness import MODELS, ROOT, small_job

FSDP1 = {"fsdp_sync_module_states": True, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}


def plan(folder, **keys):
    return small_job(folder, **keys).launch(1, "plan", "--json", "--ranks=2", memory="8GiB")


def planned(folder, **keys):
    folder.mkdir()
    result = plan(folder, **keys)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def with_ds_config(folder, ds_config):
    (folder / "ds.json").write_text(json.dumps(ds_config))
    return {"deepspeed": folder / "ds.json"}


def warnings(result):
    assert result.returncode == 0, result.stderr
    return [line for line in result.stderr.splitlines() if line.startswith("warning:")]


@pytest.mark.parametrize(
    ("fsdp", "own"),
    [
        ({"fsdp": ["full_shard", "auto_wrap"], "fsdp_config": FSDP1}, {"zero_stage": 3}),
        ({"fsdp": "shard_grad_op  auto_wrap"}, {"zero_stage": 2}),
        ({"fsdp": ["no_shard", "offload"]}, {"zero_stage": 0, "offload_optimizer": True}),
        ({"fsdp": True, "fsdp_config": {"fsdp_sharding_strategy": "HYBRID_SHARD"}}, {"zero_stage": 3}),
        ({"fsdp": ["full_shard"], "fsdp_config": {"sharding_strategy": 3}}, {"zero_stage": 0}),
        ({"fsdp_version": 2, "fsdp_config": {"reshard_after_forward": False}}, {"zero_stage": 2}),
        (
            {"fsdp_config": {"version": 2, "offload_params": True}},
            {"zero_stage": 3, "offload_optimizer": True},
        ),
        (
            {"fsdp_config": {"activation_checkpointing": True}, "gradient_checkpointing": False},
            {"zero_stage": 3, "gradient_checkpointing": True},
        ),
        ({"fsdp": ["offload"], "zero_stage": 1, "offload_optimizer": False}, {"zero_stage": 1}),
        ({"fsdp": True, "optimizer": "adamw_8bit"}, {"zero_stage": 3, "optimizer_state": "int8"}),
        ({"dp_shard_size": 2, "dp_replicate_size": 4}, {"zero_stage": 3}),
        ({"fsdp": [], "fsdp_config": None, "dp_shard_size": 1}, {"optimizer_state": "bf16"}),
    ],
)
def test_fsdp_plans_like_zruns_own_keys(tmp_path, fsdp, own):
    assert planned(tmp_path / "a", **fsdp) == planned(tmp_path / "b", **{"optimizer_state": "fp32"} | own)


@pytest.mark.parametrize("dialect", ["fsdp", "deepspeed"])
def test_parameter_offload_streams_an_adapters_base(tmp_path, dialect):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    keys = {"fsdp": "offload"} if dialect == "fsdp" else with_ds_config(tmp_path, {"zero_optimization": zero})
    assert "leaves trained weights on the device" in plan(tmp_path, **keys).stderr
    lora = {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True}
    lora |= {"base_model": MODELS / "llama", "reinit_weights": False}
    own = {"zero_stage": 3, "offload_optimizer": True, "layer_offloading": True}
    assert planned(tmp_path / "a", **lora, **keys) == planned(tmp_path / "b", **lora, **own)


@pytest.mark.parametrize("key", ["fp16", "float16", "bfloat16", "deepspeed"])
def test_sixteen_bits_train_as_bf16_even_beside_bf16_false(tmp_path, key):
    job = small_job(tmp_path, optimizer_state="fp32", zero_stage=2)
    ds_config = {"fp16": {"enabled": True, "loss_scale": 0}, "bf16": {"enabled": False}}
    keys = with_ds_config(tmp_path, ds_config) if key == "deepspeed" else {key: True}
    result = job.launch(bf16=False, output_dir="half", **keys)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("zrun trains in bf16 instead") == (key != "bfloat16")
    weights = (job.train() / "model.safetensors").read_bytes()
    assert (tmp_path / "half" / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"epochs": 20}, "unknown key 'epochs'; did you mean 'num_epochs'?"),
        ({"cutoff_len": 8}, "did you mean 'sequence_len'?"),
        ({"adam_eps": 1e-6}, "did you mean 'adam_epsilon'?"),
        ({"lr": 1}, "did you mean 'learning_rate'?"),
        ({"numTrainEpochs": 1}, "did you mean 'num_epochs'?"),
        ({"context_parapllel_size": 2}, "did you mean 'context_parallel_size'?"),
        ({"train_on_eos": "all"}, "indent it under an entry of datasets"),
        ({"training": {"num_epochs": 3}}, "num_epochs inside it counts only at the top level"),
        ({"data_seed": 1, "strict": True}, "unknown key 'data_seed', which strict: true refuses"),
        ({"fsdp_config": {"fsdp_ofload_params": True}}, "did you mean 'offload_params'?"),
        ({"fsdp_config": {"offload_params": "cpu"}}, "fsdp_config.offload_params must be true or false"),
        ({"optim_args": {"eps": 1e-6}}, "set adam_epsilon: 1e-06"),
        ({"optim_args": {"betas": [0.9, 0.95]}}, "set adam_beta2: 0.95"),
        ({"optim_args": "fused=true, weight_decay=0.1"}, "set weight_decay: 0.1"),
        ({"optim_args": {"amsgrad": True}}, "optim_args.amsgrad is not supported"),
        ({"push_to_hub": False, "hub_model_id": "a/b"}, "push_to_hub is false, but hub_model_id uploads"),
        ({"liger_use_token_scaling": True}, "liger_use_token_scaling is not supported"),
        ({"model_config": {"rope_theta": 1}}, "a copy of the model's config.json"),
        ({"bnb_4bit_quant_type": "fp4"}, "bnb_config_kwargs"),
        ({"plugins": ["axolotl.integrations.spectrum.SpectrumPlugin"]}, "SpectrumPlugin' is not supported"),
        ({"lr_scheduler": "warmup_stable_decay"}, "needs num_decay_steps"),
        ({"lr_scheduler": "cosine_with_min_lr"}, "needs either min_lr or min_lr_rate"),
        ({"lr_scheduler_kwargs": {"min_lr": 0}}, "does not apply to lr_scheduler: cosine"),
        ({"cosine_min_lr_ratio": 1.5}, "cosine_min_lr_ratio must be a number from 0 to 1"),
        ({f"unheard_of_{n}": 1 for n in range(20_000)}, "after 100 others"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_key_that_was_meant_to_count_is_refused(tmp_path, keys, message):
    result = plan(tmp_path, **keys)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_leftover_keys_get_one_warning_and_change_nothing(tmp_path):
    leftovers = {"data_seed": 1, "name": "mine", "hf_token": "hunter22", "eval_table_max_new_tokens": None}
    harmless = {"optim_args": {"eps": 1e-8}, "device_map": {"": 0}, "use_scattermoe": True, "kd_alpha": 0.9}
    result = plan(tmp_path, **leftovers, **harmless)
    [warning] = warnings(result)
    assert re.findall(r"'(\w+)'", warning) == list(leftovers)
    assert "hunter22" not in result.stderr
    assert json.loads(result.stdout) == planned(tmp_path / "plain")


def test_an_unknown_key_on_the_command_line_is_an_error(tmp_path):
    result = small_job(tmp_path).launch(1, "plan", data_seed=1)
    assert result.returncode == 2
    assert "unknown key 'data_seed'; docs/configuration.md lists the keys" in result.stderr


def test_push_to_hub_alone_says_that_it_uploads_nothing(tmp_path):
    [warning] = warnings(plan(tmp_path, push_to_hub=True))
    assert "set hub_model_id" in warning


@pytest.mark.parametrize("seed", range(4))
def test_two_edits_of_any_documented_key_are_never_ignored(tmp_path, seed):
    generator = random.Random(seed)
    page = (ROOT / "docs" / "configuration.md").read_text()
    keys = sorted(set(re.findall(r"^\| `(\w{9,})`", page.partition("| Dataset key")[0], re.M)))
    keys += re.findall(r"^\| `(\w{9,})`", page.partition("## Steps")[2], re.M)

    def edit(name):
        at, letter = generator.randrange(len(name) - 1), generator.choice(string.digits[5:8])
        return name[:at] + generator.choice([letter, letter + name[at], ""]) + name[at + 1 :]

    typos = {edit(edit(key)) for key in generator.sample(keys, 15)} - set(keys)
    result = plan(tmp_path, **dict.fromkeys(typos, 1))
    assert set(re.findall(r"unknown key '(\w+)'; did you mean", result.stderr)) == typos


def test_a_ds_configs_leftovers_share_that_rule(tmp_path):
    ds_config = {"comms_config": {"verbose": False}, "monitor_config": {"enabled": False}, "cluster": "a"}
    job = small_job(tmp_path, owner="me", **with_ds_config(tmp_path, ds_config))
    [warning] = warnings(job.launch(1, "plan"))
    assert warning.endswith("'owner', 'cluster'")
    assert "ds.json: unknown key 'cluster'" in job.launch(1, "plan", strict=True).stderr
    assert "both choose the sharding" in job.launch(1, "plan", fsdp="full_shard").stderr
    for key, message in [
        ("gradient_cliping", "'gradient_clipping'?"),
        ("lr", "set learning_rate in the YAML"),
    ]:
        result = job.launch(1, "plan", **with_ds_config(tmp_path, {key: 1}))
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
