"""Formats, folders, splits and the Hub, against what the `datasets` library reads."""

import gzip
import json
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_model import turns, write_chat_model
from harness import MODELS, Job, run, write_rows
from hub_harness import HF, REPO, always
from huggingface_hub import get_cached_repo_tree
from testhub import Reply


def numbered(numbers):
    return [{"input_ids": [1, number], "note": '}{"]\\'} for number in numbers]


def job_with(folder, *sources):
    return Job(folder, base_model=MODELS / "llama", datasets=sources, max_steps=1)


def numbers_in(folder, *sources):
    return [sample["input_ids"][1] for sample in job_with(folder, *sources).samples()]


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(numbered(content)), path, row_group_size=3)
        elif path.suffix == ".json":
            path.write_text(json.dumps(numbered(content), indent=1))
        elif path.suffix == ".csv":
            path.write_text("input_ids\n" + "".join(f'"[1, {number}]"\n' for number in content))
        elif path.suffix == ".gz":
            path.write_bytes(gzip.compress(write_rows(path, numbered(content)).read_bytes()))
        else:
            write_rows(path, numbered(content))
    return folder


def numbers_of_datasets(folder, **options):
    rows = datasets.load_dataset(str(folder), cache_dir=str(folder.parent / "cache"), **options)
    return [ids[1] for ids in rows["input_ids"]]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet"])
def test_slices_run_across_files(tmp_path, kind):
    folder = write_files(tmp_path / "set", {f"a.{kind}": range(11), f"b.{kind}": range(11, 25)})
    splits = [
        "train",
        "train[:13]",
        "train[-3:]",
        "train[10%:50%]",
        "train[-30%:]",
        "train[5:99]",
        "train[:2]+train[20:-1]",
    ]
    want = [number for split in splits for number in numbers_of_datasets(folder, split=split)]
    assert numbers_in(tmp_path, *({"path": "set", "split": split} for split in splits)) == want


CARD = """---
configs:
- config_name: a
  data_files:
  - split: train
    path: a/x-*
  - split: hard
    path: [a/y.jsonl]
- config_name: b
  default: true
  data_files: b/**
---
"""
WITH_CARD = {"README.md": CARD, "a/x-1.jsonl": [1], "a/x-2.jsonl": [2], "a/y.jsonl": [3], "b/c/d.jsonl": [4]}


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (
            {
                "data/train-00000-of-00002.parquet": [1],
                "data/train-00001-of-00002.parquet": [2],
                "data/train_sft-00000-of-00001.parquet": [3],
            },
            {},
        ),
        ({"my_train.jsonl": [1], "test.jsonl": [2], ".train.jsonl": [4]}, {}),
        ({"train/a.jsonl": [1], "dev/a.jsonl": [2], "val2/train.jsonl": [3]}, {"split": "validation"}),
        ({"a.jsonl": [1], "deep/b.jsonl": [2], "notes.txt": "x", "README.md": "# Mine"}, {}),
        ({"a.jsonl.gz": [1], "b.jsonl": [2]}, {}),
        ({"train.parquet": [1], "train.csv": [1], "test.parquet": [2], "dataset_infos.json": "{}"}, {}),
        ({"data/train-00000-of-00001.parquet": [1], "train.jsonl": [1], "stats.json": "{}"}, {}),
        ({"csv/train.csv": [1], "parquet/train.parquet": [1], "LICENSE.txt": "x"}, {}),
        ({"a.jsonl": [1], ".old/a.jsonl": [2], "README.md": "# Mine"}, {"data_files": "**"}),
        (
            {
                "README.md": "---\nconfigs:\n- config_name: a\n  data_dir: eval\n---",
                "eval/train.jsonl": [1],
                "eval/test.jsonl": [2],
                "other/a.jsonl": [3],
            },
            {},
        ),
        (WITH_CARD, {}),
        (WITH_CARD, {"name": "a"}),
        (WITH_CARD, {"name": "a", "split": "hard"}),
        (WITH_CARD, {"data_files": ["a/y.jsonl", "a/x-*"]}),
    ],
)
def test_a_folders_files_are_chosen_as_the_library_chooses_them(tmp_path, files, options):
    want = numbers_of_datasets(write_files(tmp_path / "set", files), **{"split": "train"} | options)
    assert numbers_in(tmp_path, {"path": "set"} | options) == want


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"train.jsonl": [1], "strained.jsonl": [2], "z.jsonl": [3]},
            "2 data files that would be left out, first 'strained.jsonl'",
        ),
        ({"a.jsonl": [1], "unit-test.jsonl": [2]}, "1 data file that would be left out, 'a.jsonl'"),
        ({"train/a.jsonl": [1], "more/a.jsonl": [2]}, "'more/a.jsonl'"),
        ({"data/train-00000-of-00001.parquet": [1], "extra.parquet": [2]}, "'extra.parquet'"),
        ({"a.jsonl": [1], "b.jsonl": [2], "c.csv": [3]}, "'c.csv': its format is not that of 'a.jsonl'"),
        ({"2023/train.parquet": [1], "2024/train.jsonl": [2]}, "'2024/train.jsonl'"),
        (
            {"train-00000-of-00002.parquet": [1], "train-00001-of-00002.jsonl": [2]},
            "'train-00001-of-00002.jsonl'",
        ),
    ],
)
def test_a_folder_loses_no_rows_silently(tmp_path, files, message):
    write_files(tmp_path / "set", files)
    result = job_with(tmp_path, {"path": "set"}).launch(1, "preview")
    assert result.returncode == 2
    assert message in result.stderr
    assert "data_files" in result.stderr
    assert sorted(numbers_in(tmp_path, {"path": "set", "data_files": "**"})) == list(range(1, len(files) + 1))


def test_a_folder_of_texts_loses_no_document_silently(tmp_path):
    write_chat_model(tmp_path / "model")
    folder = write_files(tmp_path / "set", {"a.txt": "a", "README.md": "b", "LICENSE": "c", "logo.png": "d"})
    job = Job(tmp_path, base_model="model", datasets=[{"path": "set", "type": "completion"}])
    assert len(job.samples()) == 1
    write_files(folder, {"b.md": "e"})
    assert "would be left out, 'b.md'" in job.launch(1, "preview").stderr


def test_copies_and_notes_are_not_trained(tmp_path):
    notes = {"README.txt": "x", "LICENSE.txt": "x", "metadata.json": "{}"}
    write_files(tmp_path / "set", {"a.jsonl": [1], "a.jsonl.gz": [1]} | notes)
    write_files(tmp_path / "both", {"a.parquet": [2], "a.csv": [3]})
    assert numbers_in(tmp_path, {"path": "set"}, {"path": "both"}, {"path": "both", "ds_type": "csv"}) == [
        1,
        2,
        3,
    ]


def saved_numbers(rows):
    return [ids[1] for ids in rows["input_ids"]]


def test_a_saved_dataset_gives_the_rows_of_load_from_disk(tmp_path):
    rows = datasets.Dataset.from_list(numbered(range(12)))
    rows.shuffle(seed=0).save_to_disk(tmp_path / "one", num_shards=3)
    state_file = tmp_path / "one" / "state.json"
    state = json.loads(state_file.read_text())
    state_file.write_text(json.dumps(state | {"_data_files": state["_data_files"][::-1]}))
    splits = {"train": rows.select([3, 1]), "train_hard": rows.select([7]), "test": rows.select([9])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "all")
    splits["train"].save_to_disk(tmp_path / "parts" / "train")
    for saved in ("one", "all/train", "parts/train"):
        datasets.load_from_disk(tmp_path / saved).map(lambda row: row)
        assert list((tmp_path / saved).glob("cache-*.arrow"))

    want = saved_numbers(datasets.load_from_disk(tmp_path / "one"))
    assert numbers_in(tmp_path, {"path": "one"}, {"path": "one", "split": "train[-5:]"}) == want + want[-5:]
    sources = [
        {"path": "all"},
        {"path": "all", "split": "train_hard+test"},
        {"path": "all/test"},
        {"path": "parts"},
    ]
    assert numbers_in(tmp_path, *sources) == [3, 1, 7, 9, 9, 3, 1]

    def error(**source):
        return job_with(tmp_path, source).launch(1, "preview").stderr

    assert "set 'split' to one of test, train, train_hard" in error(path="all", split="dev")
    assert "has no split 'test'" in error(path="one", split="test")
    write_files(tmp_path / "all", {"extra.jsonl": [1]})
    assert "would be left out, 'extra.jsonl'" in error(path="all")
    (tmp_path / "one" / "data-00001-of-00003.arrow").unlink()
    assert "lacks 'data-00001-of-00003.arrow'" in error(path="one")


def test_a_saved_dataset_on_the_hub_is_read_and_a_stray_file_there_is_refused(site):
    rows = datasets.Dataset.from_list(numbered(range(5)))
    folder = site.folder / "set"
    datasets.DatasetDict({"train": rows, "test": rows.select([0])}).save_to_disk(folder)
    site.hub.create_repo(REPO, repo_type="dataset")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    site.hub.put_files(REPO, files, repo_type="dataset")
    command = job_with(site.folder, {"path": REPO}).command(1, "preview")
    for settings in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert f"{REPO}: 5 rows" in run(command, site.folder, env=site.environment | settings).stderr
    site.hub.put_files(REPO, {"extra.jsonl": b"{}"}, repo_type="dataset")
    assert "would be left out, 'extra.jsonl'" in run(command, site.folder, env=site.environment).stderr


def test_chats_in_parquet_equal_those_in_json(tmp_path):
    call = {"function": {"name": "f", "arguments": {"x": 1.0, "y": [True, 2 > 3]}}}
    rows = [
        {"messages": turns('"é\\\n\x01', "😀")},
        {"messages": [*turns("A"), {"role": "assistant", "tool_calls": [call]}]},
    ]
    write_chat_model(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", rows)
    pq.write_table(
        pa.Table.from_pylist([row | {"image": b"\xff"} for row in rows]),
        tmp_path / "arrow.parquet",
        compression="zstd",
    )
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "library.parquet")
    template = (
        "{% for m in messages %}{{ m.role }}{{ m.content }}{{ m.tool_calls }}{{ eos_token }}{% endfor %}"
    )
    sources = [
        {"path": name, "type": "chat_template"} for name in ("rows.jsonl", "arrow.parquet", "library.parquet")
    ]
    samples = Job(tmp_path, base_model="model", datasets=sources, chat_template_jinja=template).samples()
    assert samples == samples[:2] * 3


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        (
            {"a.json": '[{"input_ids": [1, 2]},\n{"input'},
            {},
            "a.json:2: expected the rest of a row, but the file ends",
        ),
        (
            {"a.json": '[{"input_ids": [1, 2]},\n\n{"input_ids": 1}]'},
            {},
            "a.json:3 (row 2): 'input_ids' must be",
        ),
        ({"a.json": "[[1, 2]]"}, {}, "expected an object for each row"),
        ({"a.json": "[] []"}, {}, "expected the end of the file"),
        ({"a.parquet": "PAR1 cut off"}, {}, "a.parquet as Parquet"),
        ({"test.jsonl": [1]}, {}, "has no split 'train'; set 'split' to one of test"),
        ({"a.jsonl": [1]}, {"path": "set/*.jsonl", "split": "test"}, "whose only split is 'train'"),
        ({"a.jsonl": [1]}, {"split": "train[5:]"}, "nothing is left to train on, so check its split"),
        ({"a.jsonl": [1]}, {"split": "train[5]"}, "split must be a name, or a slice"),
        ({"a.xlsx": "x"}, {}, ".xlsx files are not supported; save the sheet as CSV"),
        ({"a.json": '[{"input_ids": [1, 2]},\n]'}, {}, "a.json:2: JSON allows no comma after the last row"),
        (
            {"a.txt": '{"input_ids": [1, 2]}'},
            {},
            "a.txt holds JSON, not plain text; give its dataset 'ds_type: json'",
        ),
        ({"a.md": "x"}, {}, "list its files in 'data_files'"),
        (WITH_CARD, {"name": "c"}, "has no subset 'c'; set its 'name' to one of these: a, b"),
        ({"a.jsonl": [1], "README.md": "---\nconfigs: [\n---"}, {}, "cannot read its configs"),
    ],
)
def test_a_fault_is_named(tmp_path, files, source, message):
    write_files(tmp_path / "set", files)
    result = job_with(tmp_path, {"path": "set"} | source).launch(1, "preview")
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize("git_hash", ["sha1", "sha256"])
def test_a_dataset_on_the_hub_is_fetched_once_and_then_works_offline(site, git_hash):
    site.hub.settings.git_hash = git_hash
    folder = write_files(
        site.folder / "set",
        {"data/train-00000-of-00001.parquet": range(9), "data/test-00000-of-00001.parquet": [9]},
    )
    site.hub.create_repo(REPO, repo_type="dataset")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("data/*")}
    site.hub.put_files(REPO, files | {"README.md": b"# Rows"}, repo_type="dataset")
    job = job_with(site.folder, {"path": REPO, "split": "train[:4]"}, {"path": REPO, "split": "train[-2:]"})
    for ranks, settings in ((3, {}), (1, {"HF_HUB_OFFLINE": "1"})):
        result = run(
            job.command(ranks, overwrite_output_dir=True), site.folder, env=site.environment | settings
        )
        assert result.returncode == 0, result.stderr
        assert f"{REPO} train[:4]: 4 rows" in result.stderr
        assert (len(site.requests("revision")), len(site.requests("resolve"))) == (1, 2)
    missing = run(
        job_with(site.folder, {"path": "no/such"}).command(1, "preview"), site.folder, env=site.environment
    )
    assert "'no/such' is not on disk, so it was looked for on the Hub" in missing.stderr


FIRST_HALF, SECOND_HALF = "data/train-0.parquet", "data/train-1.parquet"


@pytest.fixture
def preview(site):
    """Previews a dataset of two files on the hub."""
    folder = write_files(site.folder / "set", {FIRST_HALF: [1, 2], SECOND_HALF: [3]})
    site.hub.create_repo(REPO, repo_type="dataset")
    files = {name: (folder / name).read_bytes() for name in (FIRST_HALF, SECOND_HALF)}
    site.hub.put_files(REPO, files, repo_type="dataset")

    def launch(status=0, **source):
        command = job_with(site.folder, {"path": REPO} | source).command(1, "preview")
        result = run(command, site.folder, env=site.environment)
        assert result.returncode == status, result.stderr
        return result.stderr

    return launch


@pytest.mark.parametrize("fetched_by", ["zrun", "hf"])
def test_a_cached_part_of_a_dataset_is_not_taken_for_the_whole(site, preview, fetched_by):
    if fetched_by == "zrun":
        preview(data_files=FIRST_HALF)
    else:
        download = [HF, "download", "--repo-type", "dataset", REPO, "--include", FIRST_HALF]
        assert run(download, site.folder, env=site.environment).returncode == 0
    site.hub.intercept = always("revision", Reply(401))
    assert f"lacks '{SECOND_HALF}'; to fetch it, run again when the Hub" in preview(status=2)
    site.environment["HF_HUB_OFFLINE"] = "1"
    errors = preview(status=2)
    assert f"lacks '{SECOND_HALF}'; to fetch it, unset HF_HUB_OFFLINE" in errors
    assert ": 2 rows" in preview(path=re.search(r" in (\S+) lacks", errors)[1])
    assert ": 2 rows" in preview(data_files=FIRST_HALF)

    cache = next(site.folder.glob("**/datasets--*/trees")).parents[1]
    listed = {file.path: file for file in get_cached_repo_tree(REPO, repo_type="dataset", cache_dir=cache)}
    assert listed[SECOND_HALF].size == (site.folder / "set" / SECOND_HALF).stat().st_size


@pytest.mark.parametrize("tree", [None, "{", '{"format_version": 2, "files": {"data/train-2.parquet": {}}}'])
def test_a_copy_without_a_readable_listing_is_used_as_it_is(site, preview, tree):
    preview()
    (listing,) = site.folder.glob("**/trees/*.json")
    listing.write_text(tree) if tree else listing.unlink()
    site.environment["HF_HUB_OFFLINE"] = "1"
    assert ": 3 rows" in preview()
    assert "only the cached copy in" in preview(status=2, split="test")


def test_a_subset_is_not_said_to_be_missing_when_only_the_cached_card_is(site, preview):
    site.hub.put_files(REPO, {"README.md": CARD.encode()}, repo_type="dataset")
    preview(data_files=FIRST_HALF)
    next(site.folder.glob("**/snapshots/*/README.md")).unlink()
    site.environment["HF_HUB_OFFLINE"] = "1"
    assert "lacks 'README.md'" in preview(status=2, name="a")


def test_linked_folders_and_overlapping_patterns_give_each_file_once(tmp_path):
    folder = write_files(tmp_path / "set", {"a.jsonl": [1], "../elsewhere/b.jsonl": [2]})
    (folder / "more").symlink_to("../elsewhere")
    (folder / "loop").symlink_to(".")
    assert numbers_in(tmp_path, {"path": "set"}, {"path": "set", "data_files": ["a*", "*.jsonl"]}) == [
        1,
        2,
        1,
    ]
