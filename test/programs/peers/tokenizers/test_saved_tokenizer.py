"""What is saved is what was trained: transformers must give the ids that zrun trained on, and stop there."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from chat_model import REAL_TEMPLATES, turns, write_chat_model
from harness import PROSE, ZRUN, Job, run, write_model_config, write_rows
from nemotron_reference import Nemotron
from peft import AutoPeftModelForCausalLM
from test_tokenizer import random_texts
from tokenizer_kinds import END, KINDS, START, train_tokenizer
from tokenizers import AddedToken, Tokenizer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

ARCHITECTURES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "olmo2": "Olmo2"}
CLASSES = [
    None,
    "PreTrainedTokenizerFast",
    "TokenizersBackend",
    "LlamaTokenizer",
    "LlamaTokenizerFast",
    "GPT2Tokenizer",
    "GPTNeoXTokenizer",
    "Qwen2Tokenizer",
]
# The tokens of each template. The first ends a turn.
TEMPLATES = {
    "gemma": ["<end_of_turn>", "<start_of_turn>"],
    "llama3": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "mistral": [END, "[INST]", "[/INST]"],
    "phi3": ["<|end|>", "<|user|>", "<|assistant|>"],
    "qwen2_5": ["<|im_end|>", "<|im_start|>"],
    "qwen3": ["<|im_end|>", "<|im_start|>", "<think>", "</think>"],
    "smollm2": ["<|im_end|>", "<|im_start|>"],
}
WAYS = [
    "tokenizer.json",
    "decoder",
    "decoder overrules",
    "added_tokens.json",
    "map",
    "list",
    "list of 5",
    "named",
]
WORDS = [*PROSE.read_text().split()[:200], "2024", "1234567", "don't", "e\u0301", "camelCase", "  ", "\n\n"]
CHAT = turns("Tide at 10?", "High.")
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def read_json(path):
    return json.loads(path.read_text())


def edit(path, **changes):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | changes))


def declare(folder, tokenizer, tokens, way):
    """Saves `tokenizer`, and gives it the AddedTokens `tokens` in one of WAYS."""
    first_id = tokenizer.get_vocab_size()
    texts = [token.content for token in tokens]
    if way in ("tokenizer.json", "decoder overrules"):
        tokenizer.add_tokens(tokens if way == "tokenizer.json" else [AddedToken(text) for text in texts])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = folder / "tokenizer_config.json"
    if way.startswith("decoder"):
        decoder = tokenizer.get_added_tokens_decoder() | dict(enumerate(tokens, first_id))
        edit(config, added_tokens_decoder={key: token.__getstate__() for key, token in decoder.items()})
        edit(folder / "special_tokens_map.json", bos_token="<ignored>")
    elif way == "added_tokens.json":
        edit(folder / way, **{text: number for number, text in enumerate(texts, first_id)})
        edit(config, additional_special_tokens=texts[:1])
    elif way == "map":
        sep = {"content": texts[1], "rstrip": True}
        edit(
            folder / "special_tokens_map.json", additional_special_tokens=texts, sep_token=sep, bos_token=END
        )
    elif way.startswith("list"):
        edit(config, **{"additional_special_tokens" if way == "list" else "extra_special_tokens": texts})
    elif way == "named":
        mask = {"__type": "AddedToken"} | tokens[1].__getstate__()
        others = {f"own_{index}": text for index, text in enumerate(texts[2:])}
        edit(config, turn_token=texts[0], mask_token=mask, extra_special_tokens=others)


def write_model(folder, kind, model_type="llama", **tokenizer_config):
    """Returns a tokenizer of that kind, which is not saved yet."""
    tokenizer = train_tokenizer(kind, [*random_texts(100, seed=0), *PROSE.read_text().splitlines()], size=900)
    write_model_config(
        folder,
        model_type=model_type,
        architectures=[f"{ARCHITECTURES[model_type]}ForCausalLM"],
        vocab_size=1280,
        hidden_size=16,
        intermediate_size=16,
        head_dim=4,
        num_hidden_layers=1,
        max_position_embeddings=1024,
        bos_token_id=None,
        eos_token_id=tokenizer.token_to_id(END),
    )
    edit(folder / "tokenizer_config.json", **{"bos_token": START, "eos_token": END} | tokenizer_config)
    return tokenizer


def add_weights(folder):
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)


def make_job(folder, chats=(), texts=(), **config):
    datasets = []
    if chats:
        rows = [chat if isinstance(chat, dict) else {"messages": chat} for chat in chats]
        datasets.append({"path": write_rows(folder / "chats.jsonl", rows), "type": "chat_template"})
    if texts:
        rows = [{"text": text} for text in texts]
        datasets.append({"path": write_rows(folder / "texts.jsonl", rows), "type": "completion"})
    defaults = {
        "base_model": folder / "model",
        "reinit_weights": "adapter" not in config,
        "datasets": datasets,
        "sequence_len": 1024,
        "max_steps": 1,
        "save_steps": 1,
    }
    return Job(folder, **defaults | config)


def trained_ids(job):
    return [sample["input_ids"] for sample in job.samples()]


def ids_of(tokenizer, chats=(), texts=()):
    ids = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    return ids + [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts]


def stops_at(model, token, **options):
    biased = {"sequence_bias": [[[token], 1e4]], "max_new_tokens": 3}
    return model.generate(torch.tensor([[5]]), **biased, **options)[0].tolist() == [5, token]


def zckpt(*words):
    result = run([Path(ZRUN).with_name("zckpt"), *words], None)
    assert result.returncode == 0, result.stderr


def merge(job):
    result = job.launch(1, "merge")
    assert result.returncode == 0, result.stderr
    return job.folder / "out" / "merged"


LORA = {"adapter": "lora", "lora_r": 2, "lora_alpha": 2, "lora_target_linear": True}


def random_case(folder, kind, model_type, generator):
    tokenizer_class = generator.choice(CLASSES)
    tokenizer = write_model(
        folder,
        kind,
        model_type,
        **({"tokenizer_class": tokenizer_class} if tokenizer_class else {}),
        **{key: generator.random() < 0.5 for key in ("add_bos_token", "add_eos_token", "add_prefix_space")},
    )
    if generator.random() < 0.3:
        tokenizer.enable_truncation(8)
        tokenizer.enable_padding(pad_token=START, pad_id=tokenizer.token_to_id(START), length=64)
    template = generator.choice(list(TEMPLATES))
    shutil.copy(REAL_TEMPLATES / f"{template}.jinja", folder / "chat_template.jinja")
    tokens = [AddedToken(text, special=True) for text in TEMPLATES[template] if text != END]
    for text in ("<one>", "<two>", "own"):
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        tokens.append(AddedToken(text, **{flag: generator.random() < 0.5 for flag in flags}))
    declare(folder, tokenizer, tokens, generator.choice(WAYS))

    def text():
        words = generator.choices([*WORDS, *["<one>", "<two>", "own", " "] * 15], k=12)
        return "So" + "".join(word + generator.choice(["", " "]) for word in words) + "."

    chats = [turns(*(text() for _ in range(length))) for length in (2, 2, 4)]
    return TEMPLATES[template][0], chats, [text() for _ in range(10)]


# For each type of model, the kinds of tokenizer with which it trains an adapter instead of all weights.
ADAPTER_KINDS = {
    "llama": ["llama2", "mistral", "llama3", "always, tokens across words", "never, split"],
    "mistral": ["mistral", "tekken", "olmo", "first, split, unfused"],
    "qwen2": ["qwen", "llama2", "prefix space", "never, no unknown"],
    "qwen3": ["qwen", "tekken", "olmo2", "always, split, some bytes"],
    "olmo2": ["olmo", "olmo2", "llama3", "prefix space", "never, split"],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_result_is_served_with_the_trained_ids_and_stops_at_the_end_of_a_turn(
    tmp_path, model_type, kind
):
    generator = random.Random(f"{model_type} {kind}")
    turn_end, chats, texts = random_case(tmp_path / "model", kind, model_type, generator)
    is_adapter = kind in ADAPTER_KINDS[model_type]
    if is_adapter:
        add_weights(tmp_path / "model")
    ends = generator.choice([{"eot_tokens": [turn_end]}, {"special_tokens": {"eos_token": turn_end}}])
    job = make_job(tmp_path, chats, texts, **ends, **(LORA if is_adapter else {}))
    trained = trained_ids(job)
    output = job.train()
    zckpt("export", output / "checkpoint-1", tmp_path / "export", "--format", "hf")
    results = [output, output / "checkpoint-1", tmp_path / "export", *([merge(job)] if is_adapter else [])]
    for result in results:
        served = AutoTokenizer.from_pretrained(result)
        assert ids_of(served, chats, texts) == trained, result
        stops = [served.convert_tokens_to_ids(token) for token in (turn_end, END)]
        settings = GenerationConfig.from_pretrained(result)
        settings.save_pretrained(tmp_path / "saved again")
        assert set(torch.tensor(settings.eos_token_id).flatten().tolist()) == set(stops)
    assert stops_at(AutoModelForCausalLM.from_pretrained(result), stops[0])
    library = Tokenizer.from_file(str(output / "tokenizer.json"))
    assert [library.encode(text).ids for text in texts] == [ids[:-1] for ids in trained[len(chats) :]]


for_each_tokenizer_class = pytest.mark.parametrize(
    ("kind", "model_type", "tokenizer_class"),
    [
        ("llama2", "mistral", "LlamaTokenizer"),
        ("llama3", "llama", "PreTrainedTokenizerFast"),
        ("mistral", "llama", "LlamaTokenizer"),
        ("qwen", "qwen2", "Qwen2Tokenizer"),
    ],
)


@pytest.mark.parametrize("way", WAYS)
@for_each_tokenizer_class
def test_declared_tokens_are_read_as_transformers_reads_them(
    tmp_path, kind, model_type, tokenizer_class, way
):
    """Each class here builds what tokenizer.json says, so only the tokens can differ."""
    tokenizer = write_model(tmp_path / "model", kind, model_type, tokenizer_class=tokenizer_class)
    tokens = [
        AddedToken("<a>", special=True, lstrip=True),
        AddedToken("<b>", special=True, rstrip=True, normalized=True),
        AddedToken("lone", single_word=True, normalized=False),
    ]
    declare(tmp_path / "model", tokenizer, tokens, way)
    texts = ["x <a> y<a>z", "x <b> y<b>z", "a lone, alone"]
    want = ids_of(AutoTokenizer.from_pretrained(tmp_path / "model"), texts=texts)
    assert trained_ids(make_job(tmp_path, texts=texts)) == want


def assert_read_and_saved_as_transformers_reads(folder, texts):
    job = make_job(folder, texts=texts)
    want = ids_of(AutoTokenizer.from_pretrained(folder / "model"), texts=texts)
    assert trained_ids(job) == want
    assert ids_of(AutoTokenizer.from_pretrained(job.train()), texts=texts) == want
    return want


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llamas_class_finds_a_normalized_end_token_after_a_letter(tmp_path, options):
    tokenizer = write_model(tmp_path / "model", "llama2", tokenizer_class="LlamaTokenizer", **options)
    declare(tmp_path / "model", tokenizer, [AddedToken(END, normalized=True, special=True)], "tokenizer.json")
    (ids,) = assert_read_and_saved_as_transformers_reads(tmp_path, [f"High.{END}Low. {END} So"])
    assert ids.count(tokenizer.token_to_id(END)) == 3


@pytest.mark.parametrize("tokenizer_class", ["Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_reserved_token_that_the_decoder_renames(tmp_path, tokenizer_class):
    tokenizer = write_model(tmp_path / "model", "qwen", "qwen3", tokenizer_class=tokenizer_class)
    declare(tmp_path / "model", tokenizer, [AddedToken("<spare>"), AddedToken("<last>")], "decoder overrules")
    config = tmp_path / "model" / "tokenizer_config.json"
    config.write_text(config.read_text().replace("<spare>", "<think>"))
    assert_read_and_saved_as_transformers_reads(tmp_path, ["<think> <spare> <last>"])


def test_a_class_names_the_tokens_that_the_files_leave_out(tmp_path):
    write_chat_model(tmp_path / "model")
    template = "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}"
    (tmp_path / "model" / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "chat_template": template})
    )
    job = make_job(tmp_path, [CHAT])
    served = AutoTokenizer.from_pretrained(job.train())
    assert (served.bos_token, served.eos_token, served.padding_side) == ("<s>", "</s>", "left")
    assert ids_of(served, [CHAT]) == trained_ids(job)


@pytest.mark.parametrize("version", ["4.50.0", "5.1.0"])
def test_mistrals_pattern_is_fixed_on_request(tmp_path, version):
    tokenizer = write_model(tmp_path / "model", "llama3", "mistral", fix_mistral_regex=True)
    file = json.loads(tokenizer.to_str())
    vocabulary = file["model"]["vocab"]
    vocabulary |= {START: len(vocabulary), END: len(vocabulary) + 1}
    vocabulary |= {f"<{number}>": number for number in range(len(vocabulary), 100_001)}
    (tmp_path / "model" / "tokenizer.json").write_text(json.dumps(file))
    edit(tmp_path / "model" / "config.json", transformers_version=version)
    text = "don't" + "".join(random_texts(10, seed=0)).replace("\x00", "") + "."
    (ids,) = assert_read_and_saved_as_transformers_reads(tmp_path, [text])
    assert (ids[:-1] == tokenizer.encode(text).ids) == (version == "5.1.0")


def test_split_special_tokens_holds_for_texts_and_is_refused_for_chats(tmp_path):
    write_chat_model(tmp_path / "model")
    job = make_job(tmp_path, texts=["a<|im_start|>b"])
    assert len(trained_ids(job)[0]) == 5  # This cache must not be used again.
    edit(tmp_path / "model" / "tokenizer_config.json", split_special_tokens=True)
    assert len(trained_ids(job)[0]) == 16
    assert_read_and_saved_as_transformers_reads(tmp_path, ["a<|im_start|>b"])
    result = make_job(tmp_path, [CHAT], chat_template="chatml", output_dir="chat").launch()
    assert (result.returncode, "sets split_special_tokens" in result.stderr) == (2, True)


def test_an_entry_of_the_vocabulary_as_the_end_token(tmp_path):
    write_model(tmp_path / "model", "mistral").save(str(tmp_path / "model" / "tokenizer.json"))
    texts = ["the other License"]
    job = make_job(tmp_path, texts=texts, special_tokens={"eos_token": "h"})
    assert ids_of(AutoTokenizer.from_pretrained(job.train()), texts=texts) == trained_ids(job)


def test_qwen2s_own_tokenizer_is_saved_unchanged_and_without_the_key_for_others(tmp_path):
    write_model(tmp_path / "model", "qwen", "qwen2").save(str(tmp_path / "model" / "tokenizer.json"))
    output = make_job(tmp_path, texts=["High."]).train()
    assert "trust_remote_code" not in read_json(output / "tokenizer_config.json")
    assert (output / "tokenizer.json").read_bytes() == (tmp_path / "model" / "tokenizer.json").read_bytes()


def test_a_model_type_that_transformers_does_not_know(tmp_path):
    write_chat_model(tmp_path / "model", tokenizer_class="LlamaTokenizer")
    Nemotron().save(tmp_path / "model")
    job = make_job(tmp_path, [CHAT], chat_template="chatml", **LORA)
    for result in (job.train(), merge(job)):
        assert ids_of(AutoTokenizer.from_pretrained(result, trust_remote_code=False), [CHAT]) == trained_ids(
            job
        )


def template(mark):
    return "{% for m in messages %}" + mark + "{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"


def write_named_templates(folder, place):
    named = {name: template(name.upper()) for name in ("default", "tool_use", "rag")}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    stale = [{"name": name, "template": "stale"} for name in named]
    write_chat_model(folder, chat_template={"list": listed, "object": named, "files": stale}[place])
    if place == "files":
        (folder / "additional_chat_templates").mkdir()
        for name, source in named.items():
            file = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
            (folder / f"{file}.jinja").write_text(source)
    return named


@pytest.mark.parametrize("place", ["list", "object", "files"])
@pytest.mark.parametrize("own", [None, template("OWN")], ids=["the tokenizer's", "another"])
def test_named_templates_are_kept_unless_another_was_trained(tmp_path, place, own):
    named = write_named_templates(tmp_path / "model", place)
    add_weights(tmp_path / "model")
    stale = tmp_path / "out" / "additional_chat_templates"
    stale.mkdir(parents=True)
    (stale / "tool_use.jinja").write_text("of an earlier model")
    job = make_job(tmp_path, [CHAT, {"messages": CHAT, "tools": TOOLS}], chat_template_jinja=own, **LORA)
    for result in (job.train(), merge(job)):
        served = AutoTokenizer.from_pretrained(result)
        assert served.chat_template == (own or named)
        ids = [served.apply_chat_template(CHAT, tools=tools, return_dict=False) for tools in (None, TOOLS)]
        assert ids == trained_ids(job)


def test_a_template_file_hides_the_list_and_a_processors_template_is_the_last_resort(tmp_path):
    write_named_templates(tmp_path / "model", "list")
    (tmp_path / "model" / "chat_template.jinja").write_text(template("FILE"))
    edit(tmp_path / "model" / "chat_template.json", chat_template=template("PROCESSOR"))
    job = make_job(tmp_path, [{"messages": CHAT, "tools": TOOLS}])
    base = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert trained_ids(job) == [base.apply_chat_template(CHAT, tools=TOOLS, return_dict=False)]
    (tmp_path / "model" / "chat_template.jinja").unlink()
    edit(tmp_path / "model" / "tokenizer_config.json", chat_template=None)
    assert AutoTokenizer.from_pretrained(job.train()).chat_template == template("PROCESSOR")


def test_named_templates_survive_a_run_on_texts_and_an_export_with_the_model(tmp_path):
    named = write_named_templates(tmp_path / "model", "files")
    output = make_job(tmp_path, texts=["High."]).train()
    zckpt(
        "export",
        output / "checkpoint-1",
        tmp_path / "export",
        "--format",
        "hf",
        "--model",
        tmp_path / "model",
    )
    for result in (output, tmp_path / "export"):
        assert AutoTokenizer.from_pretrained(result).chat_template == named


@pytest.mark.parametrize(
    ("top_level", "own", "names"),
    [
        (None, ["A", None], ["trained_1", "default"]),
        ("TOP", ["A", None, "A"], ["trained_1", "default", "trained_1"]),
        ("UNUSED", ["A", "B"], ["default", "trained_1"]),
    ],
)
def test_each_of_several_templates_is_saved(tmp_path, top_level, own, names):
    write_chat_model(tmp_path / "model", chat_template=template("MODEL"))
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}])
    datasets = [
        {"path": rows, "type": "chat_template", "chat_template_jinja": mark and template(mark)}
        for mark in own
    ]
    job = make_job(tmp_path, datasets=datasets, chat_template_jinja=top_level and template(top_level))
    served = AutoTokenizer.from_pretrained(job.train())
    assert set(served.chat_template) == set(names)
    ids = [served.apply_chat_template(CHAT, chat_template=name, return_dict=False) for name in names]
    assert ids == trained_ids(job)


def test_the_runs_template_variables_become_defaults(tmp_path):
    source = "\n  {% if not thinks %}{{ sign }}{{ budget }}{% endif %}" + template("")
    write_chat_model(tmp_path / "model", chat_template=source)
    variables = {
        "thinks": False,
        "sign": '"%}\n\\é\x01\f',
        "budget": -1.5,
        "not a name": 1,
    }
    job = make_job(tmp_path, [CHAT], chat_template_kwargs=variables)
    served = AutoTokenizer.from_pretrained(job.train())
    assert ids_of(served, [CHAT]) == trained_ids(job)
    assert served.apply_chat_template(CHAT, thinks=True, tokenize=False).startswith("\nuser")
    assert trained_ids(make_job(tmp_path, [CHAT], base_model="out", output_dir="again")) == ids_of(
        served, [CHAT]
    )


@pytest.mark.parametrize(
    ("settings", "config", "stops"),
    [
        ({"eos_token_id": [257, 262], "do_sample": True, "top_k": 5}, {}, [259, 257, 262]),
        ({"eos_token_id": 257, "pad_token_id": -1, "_from_model_config": True}, {}, [259, 257]),
        ({"do_sample": True, "top_k": 5}, {"eos_token_id": [257, 259]}, [257, 259]),
        (None, {"eos_token_id": 262, "pad_token_id": -1, "temperature": 0.5}, [259, 262]),
    ],
)
def test_a_model_stops_at_the_end_token_and_wherever_it_did(tmp_path, settings, config, stops):
    write_chat_model(tmp_path / "model")
    edit(tmp_path / "model" / "config.json", **config)
    if settings:
        edit(tmp_path / "model" / "generation_config.json", **settings)
    output = make_job(tmp_path, texts=["High."]).train()
    saved = GenerationConfig.from_pretrained(output)
    saved.save_pretrained(tmp_path / "saved again")
    assert (saved.eos_token_id, saved.bos_token_id, saved.top_k) == (
        stops,
        256,
        (settings or {}).get("top_k"),
    )
    assert 259 in torch.tensor(AutoConfig.from_pretrained(output).eos_token_id)


@pytest.mark.parametrize(("asked", "saved"), [("<|eot_id|>", 262), ("[PAD]", 263), ("a", 64)])
def test_the_pad_token_is_saved_but_changes_neither_the_training_nor_a_resume(tmp_path, asked, saved):
    write_chat_model(tmp_path / "model")
    job = make_job(tmp_path, texts=["x<|eot_id|>b<|im_end|>c"], max_steps=2)
    plain = job.train(output_dir="plain")
    padded = {"special_tokens": json.dumps({"pad_token": asked})}
    result = job.launch(resume_from_checkpoint=plain / "checkpoint-1", **padded)
    assert result.returncode == 0, result.stderr
    assert "changed since" not in result.stderr
    output = tmp_path / "out"
    assert (output / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()
    loaders = (AutoTokenizer, AutoConfig, GenerationConfig)
    assert [loader.from_pretrained(output).pad_token_id for loader in loaders] == [saved] * 3


def test_a_pad_token_without_an_embedding_stays_out_of_the_config(tmp_path):
    write_chat_model(tmp_path / "model", pad_token="[PAD]")
    edit(tmp_path / "model" / "config.json", vocab_size=263)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 259]}])
    output = make_job(tmp_path, datasets=[{"path": rows}]).train()
    assert AutoModelForCausalLM.from_pretrained(output).config.pad_token_id is None


def test_peft_stops_with_the_adapters_settings(tmp_path):
    write_chat_model(tmp_path / "model", eos_token="</s>")
    add_weights(tmp_path / "model")
    result = make_job(tmp_path, [CHAT], chat_template="chatml", eot_tokens=["<|im_end|>"], **LORA).launch()
    assert "PEFT reads none from an adapter" in result.stderr
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not stops_at(model, 259)
    assert stops_at(model, 259, generation_config=GenerationConfig.from_pretrained(tmp_path / "out"))


def test_an_adapter_that_is_trained_further_keeps_its_template_and_stop_tokens(tmp_path):
    write_chat_model(tmp_path / "model", eos_token="</s>", model_max_length=64)
    add_weights(tmp_path / "model")
    first = make_job(tmp_path, [CHAT], chat_template="chatml", eot_tokens=["<|im_end|>"], **LORA).train(
        output_dir="first"
    )
    job = make_job(tmp_path, texts=["High."], **LORA)
    job.train(lora_model_dir=first)
    merged = merge(job)
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(first).chat_template
    assert tokenizer.model_max_length == 1024
    assert stops_at(AutoModelForCausalLM.from_pretrained(merged), 259)


def test_a_merge_of_a_released_adapter_has_the_ids_of_tokenizer_json(tmp_path):
    write_chat_model(tmp_path / "model", tokenizer_class="GPT2Tokenizer")
    add_weights(tmp_path / "model")
    job = make_job(tmp_path, texts=["High."], allow_other_base=True, **LORA)
    adapter = job.train()
    edit(adapter / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    (adapter / "zrun-base.txt").write_text(f"1 {'0' * 64}\n")
    assert read_json(merge(job) / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_a_merge_takes_the_tokenizer_that_transformers_saved_with_an_adapter(tmp_path):
    write_named_templates(tmp_path / "model", "files")
    edit(tmp_path / "model" / "special_tokens_map.json", eos_token="<|im_end|>")
    add_weights(tmp_path / "model")
    job = make_job(tmp_path, [CHAT], **LORA)
    adapter = job.train()
    (adapter / "generation_config.json").unlink()
    (adapter / "special_tokens_map.json").unlink()
    own = PreTrainedTokenizerFast.from_pretrained(adapter)
    own.eos_token = "<|eot_id|>"
    own.chat_template = {"default": template("A"), "tool_use": template("B")}
    own.save_pretrained(adapter)
    merged = merge(job)
    served = AutoTokenizer.from_pretrained(merged)
    assert (served.eos_token, served.chat_template) == (own.eos_token, own.chat_template)
    assert stops_at(AutoModelForCausalLM.from_pretrained(merged), own.eos_token_id)


@pytest.mark.parametrize(
    "file", [None, "version https://git-lfs.github.com/spec/v1\n", '{"model": {"vocab": []}}']
)
def test_pre_tokenized_rows_leave_any_tokenizer_as_it_is(tmp_path, file):
    write_chat_model(tmp_path / "model", tokenizer_class="GPT2Tokenizer")
    if file:
        (tmp_path / "model" / "tokenizer.json").write_text(file)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 259]}])
    output = make_job(tmp_path, datasets=[{"path": rows}]).train()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (output / name).read_bytes() == (tmp_path / "model" / name).read_bytes()
    assert file or stops_at(AutoModelForCausalLM.from_pretrained(output), 259)


def test_the_library_saves_the_tokenizer_that_it_encodes_with(tmp_path):
    named = write_named_templates(tmp_path / "model", "files")
    edit(tmp_path / "model" / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    add_weights(tmp_path / "model")
    case = {
        "model": "model", "output": "out", "bf16": False, "stage": 2, "sequence_len": 8,
        "gradient_checkpointing": False, "sequences": [[[1], [2]]] * 4, "rewards": [0, 1, 0, 1],
        "group_size": 2, "prompts": [[1]], "max_new_tokens": 1,
    }  # fmt: skip
    (tmp_path / "cases.json").write_text(json.dumps([case]))
    result = run([Path(ZRUN).parents[1] / "test" / "use_model", "cases.json"], tmp_path)
    assert result.returncode == 0, result.stderr
    checkpoint = tmp_path / json.loads(result.stdout)[0]["checkpoint"]
    served = AutoTokenizer.from_pretrained(checkpoint)
    library = Tokenizer.from_file(str(tmp_path / "model" / "tokenizer.json"))
    assert served("Tide at 10?").input_ids == library.encode("Tide at 10?").ids
    assert served.chat_template == named
    assert stops_at(AutoModelForCausalLM.from_pretrained(checkpoint), 259)


def test_smollm2_is_served_with_the_digits_that_it_was_trained_on(tmp_path, download):
    """Its class leaves out the step of tokenizer.json that splits digits."""
    names = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
    real = download("HuggingFaceTB/SmolLM2-135M-Instruct", *names)
    write_model_config(tmp_path / "model", vocab_size=49152, hidden_size=16, max_position_embeddings=1024)
    for name in names:
        shutil.copy(real / name, tmp_path / "model")
    texts = [text for text in random_texts(400, seed=3) if "\x00" not in text]
    chats = [turns(text, "Steps:\n\n1. Add  2.") for text in texts]
    job = make_job(tmp_path, chats)
    trained = trained_ids(job)
    assert ids_of(AutoTokenizer.from_pretrained(tmp_path / "model"), chats) != trained
    assert ids_of(AutoTokenizer.from_pretrained(job.train()), chats) == trained


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": {}}}', "the key 'x' must be a token id"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"1": {}}}', "'content' is missing"),
        ("tokenizer_config.json", '{"additional_special_tokens": [1]}', "additional_special_tokens"),
        ("added_tokens.json", '{"<a>": "b"}', "added_tokens.json"),
        ("tokenizer.json", '{\n"added_tokens":\n[tru],\n"model": {}}', "invalid JSON at line 3"),
        ("tokenizer.json", '{"added_tokens": [], "model": {"vocab": {"a', "may be truncated"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "tokenizer.json: invalid JSON"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    write_chat_model(tmp_path / "model")
    (tmp_path / "model" / name).write_text(text)
    result = make_job(tmp_path, texts=["High."]).launch()
    assert result.returncode == 2
    assert message in result.stderr
