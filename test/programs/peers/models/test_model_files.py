"""Weight files and configs that transformers loads: zrun has their loss, and its results load too."""

import json
import pickle
import random
import shutil
import struct

import pytest
import safetensors
import torch
from harness import MODELS, Job, logged, random_rows, write_rows
from peft import PeftModel
from safetensors.torch import load_file, save_file
from test_gspo import output_of
from transformers import AutoModel, AutoModelForCausalLM

ROWS = random_rows(4, 90, 20)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LORA = {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 261888\n"


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def mean_loss(model):
    targets = sum(label >= 0 for row in ROWS for label in row["labels"][1:])
    tensors = [{key: torch.tensor([values]) for key, values in row.items()} for row in ROWS]
    return sum(model(**row, num_items_in_batch=targets).loss for row in tensors).item()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def start(folder, case="llama", **changes):
    """A job, its base_model without weights, and the weights."""
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(config_of(MODELS / case) | changes))
    datasets = [{"path": write_rows(folder / "rows.jsonl", ROWS)}]
    settings = {"bf16": False, "global_batch_size": 4, "max_steps": 2, "save_steps": 1, "sequence_len": 20}
    job = Job(folder, base_model="model", datasets=datasets, lr_scheduler="constant", **settings)
    return job, model, load_file(MODELS / case / "model.safetensors")


def refusal(job, *words, **overrides):
    result = job.launch(1, *words, **overrides)
    assert result.returncode == 2, result.stderr
    return result.stderr


def assert_trains_as_transformers(job, model, ranks=1):
    output = job.train(ranks, zero_stage=3)
    want = [mean_loss(load(model)), mean_loss(load(output / "checkpoint-1"))]
    assert logged(output, "loss") == pytest.approx(want, rel=1e-5)
    return output


def assert_merges_as_peft(job, model):
    adapter = job.train(output_dir="lora", **LORA)
    assert logged(adapter, "loss")[0] == pytest.approx(mean_loss(load(model)), rel=1e-5)
    result = job.launch(1, "merge", output_dir="lora")
    assert result.returncode == 0, result.stderr
    want = PeftModel.from_pretrained(load(model), adapter).merge_and_unload()
    torch.testing.assert_close(load(adapter / "merged").state_dict(), want.state_dict(), rtol=0, atol=1e-6)
    assert not list(adapter.glob("merged/*.bin*"))
    return adapter / "merged"


def save_one(tensors, model, **options):
    torch.save(tensors, model / "pytorch_model.bin", **options)


def save_shards(tensors, model):
    files = {name: f"pytorch_model-0000{index % 3 + 1}-of-00003.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, model / file)
    (model / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def save_without_crcs(tensors, model):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        save_one(tensors, model)


def as_views(tensors, seed):
    """The same values in one storage, at any offsets, in any order of the axes, and with gaps."""
    generator = random.Random(seed)
    storage = torch.full([sum(9 * tensor.numel() + 9 for tensor in tensors.values())], torch.nan)
    views, offset = {}, 0
    for name, tensor in tensors.items():
        offset += generator.randrange(9)
        strides, stride = [0] * tensor.dim(), 1
        for axis in generator.sample(range(tensor.dim()), tensor.dim()):
            strides[axis] = stride * generator.choice([1, 1, 2, 3])
            stride = strides[axis] * tensor.shape[axis]
        views[name] = storage.as_strided(tensor.shape, strides, offset).copy_(tensor)
        offset += stride
    return views


FORMATS = {
    "one file": save_one,
    "shards": save_shards,
    "views": lambda tensors, model: save_one(as_views(tensors, 1), model),
    "legacy": lambda tensors, model: save_one(
        as_views(tensors, 2), model, _use_new_zipfile_serialization=False
    ),
    "parameters without CRCs": lambda tensors, model: save_without_crcs(
        {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()}, model
    ),
}


@pytest.mark.parametrize("form", FORMATS)
def test_pickled_weights_train_and_merge(tmp_path, form):
    job, model, tensors = start(tmp_path)
    FORMATS[form](tensors, model)
    assert_trains_as_transformers(job, model, ranks=3 if form == "views" else 1)
    assert_merges_as_peft(job, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_pickled_state_dict_gives_the_bits_of_its_safetensors(tmp_path, dtype):
    job, model, _ = start(tmp_path, "llama-tied")
    loaded = load(MODELS / "llama-tied").to(dtype)
    state = loaded.state_dict()
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_one(state, model)
    loaded.save_pretrained(tmp_path / "safe")
    pickled, safe = job.train(), job.train(base_model="safe", output_dir="other")
    assert (pickled / "model.safetensors").read_bytes() == (safe / "model.safetensors").read_bytes()
    job.train(output_dir="lora", **LORA)
    assert job.launch(1, "merge", base_model="safe", output_dir="lora").returncode == 0


def test_safetensors_win_and_an_earlier_pickle_is_moved_from_beside_the_result(tmp_path):
    job, model, tensors = start(tmp_path)
    save_file(tensors, model / "model.safetensors")
    (model / "pytorch_model.bin").write_text(POINTER)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "pytorch_model.bin").write_text("earlier")
    output = assert_trains_as_transformers(job, model)
    assert [path.parent.name for path in output.rglob("*.bin")] == ["superseded-1"]


class Command:
    def __reduce__(self):
        return open, ("ran", "w")


def flip_a_bit(tensors, model):
    save_one(tensors, model)
    data = bytearray((model / "pytorch_model.bin").read_bytes())
    data[data.index(tensors[HEAD].numpy().tobytes()[:64])] ^= 1
    (model / "pytorch_model.bin").write_bytes(data)


def truncate(tensors, model, **options):
    save_one(tensors, model, **options)
    (model / "pytorch_model.bin").write_bytes((model / "pytorch_model.bin").read_bytes()[:-50])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            lambda tensors, model: save_one(tensors | {"x": Command()}, model),
            "'x', which is not a plain tensor",
        ),
        (
            lambda tensors, model: save_one({"module": tensors}, model),
            "'module', which is not a plain tensor",
        ),
        (lambda _, model: save_one(torch.nn.Linear(2, 2), model), "holds no state dict"),
        (lambda tensors, model: save_one(tensors | {HEAD: tensors[HEAD].to(torch.int8)}, model), "type 'I8'"),
        (lambda _, model: (model / "pytorch_model.bin").write_bytes(pickle.dumps(Command())), "not a zip"),
        (flip_a_bit, "fails its CRC-32"),
        (truncate, "is truncated"),
        (lambda *both: truncate(*both, _use_new_zipfile_serialization=False), "is truncated"),
    ],
)
def test_a_pickle_that_is_no_sound_state_dict_is_refused_and_never_run(tmp_path, write, message):
    job, model, tensors = start(tmp_path)
    write(tensors, model)
    assert message in refusal(job)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "pytorch_model-00002-of-00003.bin",
    ],
)
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    job, model, tensors = start(tmp_path)
    save_shards(tensors, model)
    (model / name).write_text(POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(job)


def renamed(tensors, rename):
    return {rename(name): tensor for name, tensor in tensors.items()}


def with_other_last_row(tensors):
    head = tensors[EMBEDDING].clone()
    head[-1] += 1
    return tensors | {HEAD: head}


LAYOUTS = {
    "only the head": lambda old: renamed(old, lambda name: HEAD if name == EMBEDDING else name),
    "both equal": lambda old: old | {HEAD: old[EMBEDDING].clone()},
    "both different": with_other_last_row,
    "no prefix": lambda old: renamed(old, lambda name: name.removeprefix("model.")),
    "no prefix, and both different": lambda old: LAYOUTS["no prefix"](with_other_last_row(old)),
    "one more prefix": lambda old: renamed(LAYOUTS["both equal"](old), lambda name: "model." + name),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_tied_weights_trains_and_merges(tmp_path, layout):
    job, model, tensors = start(tmp_path, "llama-tied")
    save_file(LAYOUTS[layout](tensors), model / "model.safetensors")
    loaded = load(model)
    is_tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert is_tied == ("different" not in layout)
    for result in (assert_trains_as_transformers(job, model), assert_merges_as_peft(job, model)):
        assert config_of(result)["tie_word_embeddings"] == is_tied
    plan = json.loads(job.launch(1, "plan", "--json").stdout)
    assert plan["parameters"] == loaded.num_parameters()


def test_a_head_that_differs_only_in_a_late_row_is_untied_and_resumes_without_the_base(tmp_path):
    job, model, tensors = start(tmp_path, "llama-tied", vocab_size=20_000)
    tensors[EMBEDDING] = torch.randn(20_000, tensors[EMBEDDING].shape[1]) / 9
    save_one(as_views(with_other_last_row(tensors), 3), model)
    output = assert_trains_as_transformers(job, model, ranks=2)
    (model / "pytorch_model.bin").unlink()
    resumed = job.train(resume_from_checkpoint=output / "checkpoint-1", output_dir="resumed", zero_stage=3)
    for name in ("model.safetensors", "config.json"):
        assert (resumed / name).read_bytes() == (output / name).read_bytes()


def test_a_tied_model_that_was_saved_without_its_head_class_trains(tmp_path):
    job, model, _ = start(tmp_path)
    AutoModel.from_pretrained(MODELS / "llama-tied").save_pretrained(model)
    for result in (assert_trains_as_transformers(job, model), assert_merges_as_peft(job, model)):
        assert config_of(result)["architectures"] == ["LlamaForCausalLM"]


def test_the_library_loads_a_pickle_unties_its_head_and_saves_its_length(tmp_path):
    _, model, tensors = start(tmp_path, "llama-tied", max_position_embeddings=10)
    save_one(with_other_last_row(tensors), model)
    sequences = [([3, 4], [5, 6, 7]), ([8], [9, 10])] * 2
    request = {"model": "model", "output": "out", "stage": 3, "bf16": False, "gradient_checkpointing": False}
    request |= {"sequence_len": 20, "prompts": [[3]], "max_new_tokens": 1, "sequences": sequences}
    (tmp_path / "cases.json").write_text(json.dumps([request | {"rewards": [1, 0] * 2, "group_size": 2}]))
    [answer] = json.loads(output_of(2, "test/use_model", "cases.json", folder=tmp_path))
    want = load(model)(torch.tensor([[3, 4]])).logits[0, -1].log_softmax(-1)[5].item()
    assert answer["log_probs"][0][0] == pytest.approx(want, abs=1e-5)
    saved = load(tmp_path / answer["checkpoint"]).config
    assert (saved.tie_word_embeddings, saved.max_position_embeddings) == (False, 20)


def test_an_untied_model_without_a_head_is_refused(tmp_path):
    job, model, tensors = start(tmp_path, "llama-tied", tie_word_embeddings=False)
    save_file(tensors, model / "model.safetensors")
    assert "set tie_word_embeddings to true" in refusal(job)


def test_offsets_are_refused_exactly_if_the_safetensors_library_refuses_them(tmp_path):
    job, model, _ = start(tmp_path)
    whole = (MODELS / "llama" / "model.safetensors").read_bytes()
    (length,) = struct.unpack("<Q", whole[:8])
    generator, verdicts = random.Random(0), set()
    for trial, change in enumerate(["swapped", "shared", "shifted", "trailing bytes"] * 3):
        header, data = json.loads(whole[8 : 8 + length]), whole[8 + length :]
        one, other = generator.sample([entry for name, entry in header.items() if "norm" in name], 2)
        if change == "swapped":
            one["data_offsets"], other["data_offsets"] = other["data_offsets"], one["data_offsets"]
        elif change == "shared":
            one["data_offsets"] = other["data_offsets"]
        elif change == "shifted":
            shift = generator.choice([-4, 4])
            one["data_offsets"] = [offset + shift for offset in one["data_offsets"]]
        else:
            data += bytes(generator.randint(1, 9))
        text = json.dumps(header).encode()
        (model / "model.safetensors").write_bytes(changed := struct.pack("<Q", len(text)) + text + data)
        try:
            safetensors.deserialize(changed)
            want = 0
        except safetensors.SafetensorError:
            want = 2
        verdicts.add(want)
        assert job.launch(output_dir=f"out{trial}", max_steps=1).returncode == want
    assert verdicts == {0, 2}


def test_a_longer_sequence_len_is_saved_with_every_result(tmp_path):
    job, model, tensors = start(tmp_path, max_position_embeddings=10)
    save_file(tensors, model / "model.safetensors")
    assert "gets max_position_embeddings: 20" in job.launch(1, "plan").stderr
    output = assert_trains_as_transformers(job, model)
    resumed = job.train(resume_from_checkpoint=output / "checkpoint-1", output_dir="resumed", zero_stage=3)
    assert logged(resumed, "loss") == logged(output, "loss")
    for result in (output, output / "checkpoint-1", resumed, assert_merges_as_peft(job, model)):
        assert config_of(result)["max_position_embeddings"] == 20
    shutil.rmtree(model)
    shutil.copytree(MODELS / "llama", model)
    assert config_of(job.train(output_dir="short"))["max_position_embeddings"] == 256


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "rope_theta": 99.0,
}


@pytest.mark.parametrize("top", [{}, {"original_max_position_embeddings": 30}])
def test_llama3_rope_takes_its_original_length_from_where_transformers_does(tmp_path, top):
    rope = LLAMA3 | dict.fromkeys(top, 64)
    job, model, tensors = start(tmp_path, rope_parameters=rope, max_position_embeddings=40, **top)
    save_file(tensors, model / "model.safetensors")
    assert_trains_as_transformers(job, model)
    result = job.launch(sequence_len=41, output_dir="long")
    assert result.returncode == (0 if top else 2)
    assert top or 'set sequence_len to 40, or add "original_max_position_embeddings": 40' in result.stderr


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8},
        {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 8},
        LLAMA3,
    ],
)
def test_a_merge_refuses_a_longer_sequence_len_exactly_if_that_would_change_the_rope(tmp_path, rope):
    changes = {"rope_parameters": {"rope_theta": 99.0} | rope, "max_position_embeddings": 16}
    job, model, tensors = start(tmp_path, **changes)
    save_file(tensors, model / "model.safetensors")
    longer = shutil.copytree(model, tmp_path / "longer")
    (longer / "config.json").write_text(json.dumps(config_of(model) | {"max_position_embeddings": 600}))
    ids = torch.arange(40)[None]
    reads_it = not torch.equal(load(model)(ids).logits, load(longer)(ids).logits)
    result = job.launch(1, "merge", lora_model_dir=MODELS / "llama-lora", sequence_len=600)
    assert (result.returncode, "set sequence_len to 16" in result.stderr) == (2 * reads_it, reads_it)
    if reads_it:
        assert job.launch(1, "merge", lora_model_dir=MODELS / "llama-lora", sequence_len=16).returncode == 0
    assert config_of(tmp_path / "out" / "merged")["max_position_embeddings"] == (16 if reads_it else 600)
