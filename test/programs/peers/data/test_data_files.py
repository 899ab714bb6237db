"""Every format gives the rows that the `datasets` library gives, or an error that names the cause."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import itertools
import json
import lzma
import random
import subprocess
import sys
import tarfile
import zipfile

import datasets
import lz4.frame
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from chat_model import turns, write_chat_model
from harness import Job, run

NAN = float("nan")
COMPRESSORS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "lz4": lz4.frame.compress,
}
CALLS_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
)


class Files:
    """Writes files, and reads them back through zrun with a tokenizer in which each byte is a token."""

    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = write_chat_model(folder / "model")
        config = folder / "model" / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2**20}))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def job(self, *names, **source):
        defaults = {"type": "completion"} | source
        sources = [
            {"path": name} | {key: value for key, value in defaults.items() if value} for name in names
        ]
        settings = {"sequence_len": 2**20, "chat_template_jinja": CALLS_TEMPLATE}
        return Job(self.folder, base_model="model", datasets=sources, **settings)

    def samples(self, *names, **source):
        return self.job(*names, **source).samples()

    def texts(self, *names, **source):
        return [self.tokenizer.decode(sample["input_ids"]) for sample in self.samples(*names, **source)]

    def error(self, name, **source):
        result = self.job(name, **source).launch(1, "preview")
        assert result.returncode == 2, result.stderr
        assert not result.stdout
        return result.stderr.partition("zrun: error:")[2]

    def library_rows(self, name, **options):
        builder = {"jsonl": "json", "tsv": "csv", "txt": "text"}.get(name.split(".")[1], name.split(".")[1])
        cache = str(self.folder / "cache")
        path = str(self.folder / name)
        return datasets.load_dataset(
            builder, data_files=path, split="train", cache_dir=cache, **options
        ).to_list()


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return Files(tmp_path)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def as_arrow(table, new_writer=pa.ipc.new_stream, rows_in_batch=3, compression=None):
    sink = io.BytesIO()
    with new_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=rows_in_batch)
    return sink.getvalue()


def as_columnar(kind, table):
    return as_parquet(table) if kind == "parquet" else as_arrow(table)


def as_zip(*names):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    return sink.getvalue()


def as_tar():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("rows.jsonl"))
    return sink.getvalue()


def random_text(generator):
    pieces = [*'ab ,;\t|"\\{}[]:\n', "\r\n", '""', "é", "語", "😀", "NaN", "-Infinity", "\x01", "\u2028"]
    length = generator.choice([1, 5, 40, 40, 40, 4000])
    text = "".join(generator.choices(pieces, k=length))
    return text if text.strip() else "blank" + text


@pytest.mark.parametrize("seed", range(3))
def test_every_format_gives_the_rows_of_the_library(files, seed):
    generator = random.Random(seed)
    columns = generator.sample(["text", "id", "note"], 3)
    rows = [{name: random_text(generator) for name in columns} for _ in range(60)]
    table = pa.Table.from_pylist(rows)
    quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    contents = {
        "jsonl": as_lines(rows),
        "json": json.dumps(rows, indent=1, ensure_ascii=False).encode(),
        "csv": as_csv(rows, quoting=quoting),
        "tsv": as_csv(rows, delimiter="\t", quoting=quoting),
    }
    for kind, data in list(contents.items()):
        extension, compress = generator.choice(list(COMPRESSORS.items()))
        cuts = [0, *sorted(generator.sample(range(len(data)), 2)), len(data)]
        members = [compress(data[start:end]) for start, end in itertools.pairwise(cuts)]
        contents[f"{kind}.{extension}"] = b"".join(members)
    contents["parquet"] = as_parquet(table, row_group_size=generator.randint(1, 70))
    contents["arrow"] = as_arrow(table, rows_in_batch=generator.randint(1, 70))
    contents["arrow.arrow"] = as_arrow(table, pa.ipc.new_file, generator.randint(1, 70), "zstd")
    names = [files.write(f"rows.{kind}", data) for kind, data in contents.items()]

    texts = [row["text"] for row in rows]
    for name in names:
        if not name.endswith(".zst"):  # The library needs a package for that, which we lack.
            options = {"sep": "\t"} if "tsv" in name else {}
            options |= {"na_filter": False} if "sv" in name else {}
            assert [row["text"] for row in files.library_rows(name, **options)] == texts, name
    assert files.texts(*names) == texts * len(names)
    assert files.texts(*names, split="train[-10%:]") == texts[-6:] * len(names)


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_compressed_text_is_read_whole_or_refused(files, extension):
    generator = random.Random(0)
    text = "".join(generator.choices(["語 ", "a ", "é\n", "😀"], k=150_000))
    packed = COMPRESSORS[extension](text.encode())
    assert files.texts(files.write(f"book.txt.{extension}", packed * 2)) == [text * 2]
    for size in (0, 1, 12, len(packed) // 2, len(packed) - 1, len(packed) + 12, 2 * len(packed) - 4):
        error = files.error(files.write(f"cut.txt.{extension}", (packed * 2)[:size]))
        assert "truncated" in error or "cut short" in error, size


def test_a_flipped_bit_in_gzip_is_refused(files):
    packed = bytearray(gzip.compress(b"some words " * 9, compresslevel=0))
    packed[30] ^= 1
    assert "damaged" in files.error(files.write("a.txt.gz", bytes(packed)))


PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@pytest.mark.parametrize("name", ["a.csv.zst", "a.arrow"])
def test_memory_does_not_grow_with_the_file(files, name):
    def peak_mib(mebibytes):
        if name == "a.arrow":
            files.write(name, as_arrow(pa.table({"text": ["a" * 2**16] * 16 * mebibytes}), rows_in_batch=16))
        else:
            pack = COMPRESSORS["zst"]
            files.write(name, pack(b"text\n") + pack((b"a" * 2**16 + b"\n") * 16) * mebibytes)
        command = files.job(name, split="train[-1:]").command(1, "preview")
        return (
            int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *command], cwd=files.folder))
            / 1024
        )

    assert peak_mib(100) < peak_mib(20) + 40


WORDS = ["007", "NA", "1e3", "null", "True", " padded ", "[1, 2]", 'a "quote", a comma;\nand a line']
TABLE = [{"id": str(number), "text": text} for number, text in enumerate(WORDS)]
PLAIN = as_csv(TABLE, lineterminator="\n")
AS_SAVED = {
    "plain": PLAIN,
    "excel": b"\xef\xbb\xbf" + as_csv(TABLE),
    "old-mac": as_csv(TABLE, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons": as_csv(TABLE, delimiter=";"),
    "tabs": as_csv(TABLE, delimiter="\t"),
    "separator-line": b"sep=;\r\n" + as_csv(TABLE, delimiter=";"),
    "no-last-line-end": PLAIN[:-1],
    "empty-rows": b"\n,\n" + PLAIN.replace(b"\n2,", b"\n  \n\n2,") + b',\n"",""\n,,,\n\n',
    "empty-columns": as_csv(TABLE, lineterminator=",,\n", quoting=csv.QUOTE_ALL),
    "empty-cells-in-rows-only": PLAIN.replace(b"007", b"007,,"),
    "omitted-last-cells": PLAIN.replace(b"id,text", b"id,text,note"),
    "typed-header": PLAIN.replace(b"id,text", b"ID ,Text "),
    "index-column": PLAIN.replace(b"id,text", b",text"),
    "index-column-and-tabs": as_csv(TABLE, delimiter="\t").replace(b"id\t", b"\t"),
    "one-column": as_csv([{"text": text} for text in WORDS]),
}


@pytest.mark.parametrize("way", AS_SAVED)
def test_cells_are_trained_as_written_however_the_table_was_saved(files, way):
    assert files.texts(files.write("a.csv", AS_SAVED[way])) == WORDS


def test_a_space_after_each_comma_belongs_to_it(files):
    assert files.texts(files.write("a.csv", "id, text\n1, one\n2,two\n")) == ["one", "two"]


def test_repeated_and_missing_column_names_are_those_of_the_library(files):
    name = files.write("a.csv", "text,,text,text.1,Text\na,b,c,d,e\n")
    [row] = files.library_rows(name)
    assert len(row) == 5
    for field, text in row.items():
        assert files.texts(name, field=field) == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            'id,text\r\n1,"a\r\nb"\r\n2,c,d\r\n',
            "a.csv:4: the row has 3 cells but the header has 2; put quotes",
        ),
        ("id,text\n1,first line\nsecond line\n", "a.csv:3: the row has 1 cell but the header has 2"),
        ('id,text\n1,"Stop," he said\n', "a.csv:2: the cell '\"Stop,\" he said' starts with a quote"),
        ('id,text\n1,"open\n2,b\n', "a.csv:2: the cell '\"open' starts with a quote"),
        ('id, text\n1, "a, b"\n', "a.csv:2: a space stands before a cell's opening quote"),
        ("My export\n\nid,text\n1,a\n", "a.csv:1: the first row, 'My export', names no column"),
        (
            "text\ncafé\n".encode("cp1252"),
            "a.csv:2: byte 0xe9 is not UTF-8 text; the file is damaged or has another",
        ),
        ("text\ncafé\n".encode("utf-16"), "is UTF-16"),
        ("text\ncafé\n".encode("utf-16-le"), "if the file is UTF-16"),
        pytest.param("text" + "," * 70_000, "more cells than the limit", id="wide"),
    ],
)
def test_an_ambiguous_table_is_refused(files, content, message):
    assert message in files.error(files.write("a.csv", content))


def test_a_row_over_the_limit_is_refused(files):
    packed = COMPRESSORS["zst"](b'text\n"' + b"a" * 2**26)
    assert "a.csv.zst:2: the row is over the limit of 64" in files.error(files.write("a.csv.zst", packed))
    table = pa.table({"text": ["a"], "scan": [b"\xff" * (2**26 + 1)]})
    name = files.write("a.parquet", as_parquet(table))
    assert files.texts(name) == ["a"]
    name = files.write("a.parquet", as_parquet(pa.table({"text": ["a" * (2**26 + 1)]})))
    assert "(row 1): the row is over the limit of 64" in files.error(name)


def test_cells_may_hold_lists_and_chats(files):
    rows = [
        {"input_ids": [1, 2, 3] * 40, "labels": [-100, 2, 3] * 40},
        {"input_ids": [4, 5], "labels": [4, 5]},
    ]
    datasets.Dataset.from_list(rows).to_csv(files.folder / "numpy.csv")
    lists = files.write(
        "lists.csv", as_csv([row | {"attention_mask": [True] * len(row["labels"])} for row in rows])
    )
    want = files.samples(files.write("rows.jsonl", as_lines(rows)), type=None)
    assert files.samples("numpy.csv", lists, type=None) == want * 2
    datasets.Dataset.from_list([{"input_ids": [1] * 2000}]).to_csv(files.folder / "long.csv")
    assert "'input_ids' was shortened with '...'" in files.error("long.csv", type=None)

    chat = turns('Say "hi"', "hi")
    name = files.write("chats.csv", as_csv([{"messages": json.dumps(chat), "system": "", "tools": ""}]))
    assert files.texts(name, type="chat_template") == ['user:Say "hi"assistant:hi']
    name = files.write("printed.csv", as_csv([{"messages": chat}]))
    assert "'messages' is written as Python prints it" in files.error(name, type="chat_template")


def test_an_empty_cell_is_a_missing_value(files):
    rows = [{"instruction": "Count", "input": "", "output": "007"}]
    want = files.samples(files.write("a.jsonl", as_lines(rows)), type="alpaca")
    name = files.write("a.csv", as_csv([*rows, {"instruction": "Rest", "input": "", "output": ""}]))
    typed = files.write("b.csv", "Instruction,Input,Output\nCount,,007\n")
    assert files.samples(name, typed, type="alpaca") == want * 2


def test_numbers_that_json_lacks_do_no_harm_in_unused_columns(files):
    text = 'NaN, "Infinity": -Infinity \\'
    rows = [{"a": NAN, "tëxt": text, "b": {"tëxt": [float("inf"), -float("inf")]}}]
    names = [files.write("a.json", json.dumps(rows)), files.write("a.jsonl", as_lines(rows))]
    assert files.texts(*names, field="tëxt") == [text] * 2
    name = files.write("b.jsonl", as_lines([{"tëxt": float("inf")}]))
    assert "b.jsonl:1: 'tëxt' holds Infinity" in files.error(name, field="tëxt")


def calling(arguments, **more):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [{"messages": [*turns("Q"), {"role": "assistant", "tool_calls": [call]} | more]}]


def test_nan_is_a_missing_value_and_is_never_trained(files):
    def outcome(rows, **source):
        result = files.job(files.write("a.jsonl", as_lines(rows)), **source).launch(1, "preview")
        assert "NaN" not in result.stdout
        return result.returncode, result.stdout

    assert outcome([{"text": NAN}]) == outcome([{"text": None}])
    row = {"instruction": "a", "output": "b"}
    assert outcome([row | {"input": NAN}], type="alpaca") == outcome([row], type="alpaca")
    name = files.write("a.jsonl", as_lines(calling({"x": 1}, content=NAN)))
    assert files.texts(name, type="chat_template") == ['user:Qassistant:f{"x": 1}']

    rows = calling({"x": NAN})
    for name in (
        files.write("a.jsonl", as_lines(rows)),
        files.write("a.parquet", as_parquet(pa.Table.from_pylist(rows))),
    ):
        assert "'messages' holds NaN" in files.error(name, type="chat_template")
    name = files.write("a.jsonl", as_lines([{"input_ids": [1, 2], "labels": [1, NAN]}]))
    assert "'labels' holds NaN" in files.error(name, type=None)


ODD_COLUMNS = {
    "image": [b"\xff"],
    "price": [decimal.Decimal("1.5")],
    "when": [{"day": datetime.date(2024, 1, 2), "score": NAN}],
    "broken": pa.array([b"\xff"]).view(pa.string()),
}


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_columns_of_every_layout_are_read(files, kind):
    texts = [
        pa.string_view(),
        pa.large_string(),
        pa.binary(),
        pa.large_binary(),
        pa.binary_view(),
        pa.binary(3),
    ]
    columns = [pa.array(["é1"], layout) for layout in texts] + [pa.array(["é1"]).dictionary_encode()]
    names = [
        files.write(f"text{index}.{kind}", as_columnar(kind, pa.table(ODD_COLUMNS | {"text": column})))
        for index, column in enumerate(columns)
    ]
    assert files.texts(*names) == ["é1"] * len(names)

    ids = [[1, 2], [3, 4], [5, 6], [7, 8]]
    lists = [
        pa.list_view(pa.int16()),
        pa.large_list_view(pa.uint64()),
        pa.large_list(pa.uint8()),
        pa.list_(pa.int8(), 2),
    ]
    names = [
        files.write(f"ids{index}.{kind}", as_columnar(kind, pa.table({"input_ids": pa.array(ids, layout)})))
        for index, layout in enumerate(lists)
    ]
    assert [sample["input_ids"] for sample in files.samples(*names, type=None)] == ids * len(names)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_an_odd_value_in_a_used_column_is_named(files, kind):
    name = files.write(f"a.{kind}", as_columnar(kind, pa.table(ODD_COLUMNS)))
    assert "(row 1): 'image' holds bytes that are not UTF-8 text" in files.error(name, field="image")
    assert "'price' holds a value of the type decimal128" in files.error(name, field="price")
    assert "'absent' is missing" in files.error(name, field="absent")
    table = pa.Table.from_pylist(calling({"day": datetime.date(2024, 1, 2)}))
    name = files.write(f"b.{kind}", as_columnar(kind, table))
    assert "'messages' holds a value of the type date32" in files.error(name, type="chat_template")
    name = files.write(f"c.{kind}", as_columnar(kind, pa.table([["a"], ["b"]], names=["text", "text"])))
    assert "several columns named 'text'" in files.error(name)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_only_the_nulls_that_pad_a_struct_are_omitted(files, kind):
    sent = datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)
    rows = calling({"x": [1, None]}, timestamp=sent) + calling({"y": 2.0})
    name = files.write(f"a.{kind}", as_columnar(kind, pa.Table.from_pylist(rows)))
    want = ['user:Qassistant:f{"x": [1, null]}', 'user:Qassistant:f{"y": 2.0}']
    assert files.texts(name, type="chat_template") == want

    messages = pa.array([json.dumps(calling({"x": None})[0]["messages"])], pa.json_())
    name = files.write(f"b.{kind}", as_columnar(kind, pa.table({"messages": messages})))
    assert files.texts(name, type="chat_template") == ['user:Qassistant:f{"x": null}']


def test_a_truncated_arrow_file_is_refused(files):
    table = pa.table({"text": list("abcdef")})
    stream = as_arrow(table)
    first_batch_only = as_arrow(table[:3])[:-8]
    assert stream.startswith(first_batch_only)
    for content in (b"", first_batch_only, stream[:-20], stream * 2, as_arrow(table, pa.ipc.new_file)[:-4]):
        assert "truncated or damaged" in files.error(files.write("a.arrow", content))


def test_feather_files_are_arrow_files(files):
    pyarrow.feather.write_feather(pa.table({"id": [1], "text": ["a"]}), files.folder / "a.feather")
    assert files.texts("a.feather") == ["a"]


LINES = as_lines([{"text": "a"}])
ONE_ROW = pa.table({"text": ["a"]})
PAGE = "<!DOCTYPE html>\n<html><body>Sign in</body></html>"
NOT_DATA = {
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "git-annex pointer": "/annex/objects/SHA256E-s9--0.txt\n",
    "Xet pointer": "# xet version 0\nfilesize = 9\nhash = '0'\n",
    "server's error message": "Entry not found",
    "zip archive": as_zip("rows.jsonl"),
    "spreadsheet": as_zip("[Content_Types].xml", "xl/workbook.xml"),
    "tar archive": as_tar(),
    "PDF document": "%PDF-1.4\n1 0 obj\n",
    "compressed with xz": lzma.compress(LINES),
    "compressed twice": gzip.compress(gzip.compress(LINES)),
}


@pytest.mark.parametrize("kind", NOT_DATA)
def test_what_is_not_data_is_named_under_any_name(files, kind):
    for name in ("rows", "a.txt", "a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.arrow"):
        assert kind in files.error(files.write(name, NOT_DATA[kind]))
    assert kind in files.error("a.txt", ds_type="text")


@pytest.mark.parametrize(
    ("ds_type", "content", "names"),
    [
        ("json", LINES, ["rows", "a.txt", "a.jsonl.1", "a.csv", "a.parquet"]),
        ("json", b'\xef\xbb\xbf[\n {\n  "text": "a"\n }\n]', ["a.txt"]),
        ("csv", "id,text\n1,a\n", ["rows", "a.txt", "a.jsonl", "a.arrow"]),
        ("parquet", as_parquet(ONE_ROW), ["rows", "a.jsonl", "a.arrow"]),
        ("arrow", as_arrow(ONE_ROW), ["a.txt", "a.parquet"]),
        ("arrow", as_arrow(ONE_ROW, pa.ipc.new_file), ["a.csv"]),
    ],
    ids=range(6),
)
def test_rows_under_another_name_are_refused_with_advice_that_works(files, ds_type, content, names):
    for name in names:
        assert f"give its dataset 'ds_type: {ds_type}'" in files.error(files.write(name, content))
    assert files.texts(*names, ds_type=ds_type) == ["a"] * len(names)


def test_a_name_that_hides_or_feigns_compression_is_refused(files):
    assert "compressed with gzip, which its name" in files.error(files.write("a.jsonl", gzip.compress(LINES)))
    assert files.texts("a.jsonl", ds_type="json") == ["a"]
    assert "take .gz off its name" in files.error(files.write("a.jsonl.gz", LINES))
    assert "unpack it" in files.error(files.write("a.parquet.gz", gzip.compress(as_parquet(ONE_ROW))))
    assert files.texts(files.write("a.parquet.gzip", as_parquet(ONE_ROW, compression="gzip"))) == ["a"]


def test_text_is_trained_as_text_if_the_user_or_its_name_says_so(files):
    for name in ("a.jsonl", "a.txt"):
        assert "is an HTML page" in files.error(files.write(name, PAGE))
    assert files.texts("a.txt", files.write("b.jsonl", LINES), ds_type="text") == [PAGE, LINES.decode()]
    assert files.texts(files.write("page.html", PAGE)) == [PAGE]
    assert "holds Parquet" in files.error(files.write("c.txt", as_parquet(ONE_ROW)), ds_type="text")
    prose = ["PAR1 is a receptor.", "BZh9 is a code.", "[1] A note", "{a} set", "Some text, and more"]
    assert files.texts(*(files.write(f"{index}.txt", text) for index, text in enumerate(prose))) == prose


def test_a_link_without_its_file_is_not_left_out(files):
    files.write("set/a.jsonl", LINES)
    (files.folder / "set/b.jsonl").symlink_to(".git/annex/objects/x")
    for path in ("set", "set/", "set/*.jsonl", "set/b.jsonl"):
        assert "b.jsonl is a git-annex link without its data" in files.error(path)


def test_training_takes_the_same_rows_from_any_format_on_several_ranks(files):
    rows = [{"text": f"row {number}"} for number in range(8)]
    weights = []
    for name in (
        files.write("a.jsonl", as_lines(rows)),
        files.write("a.csv.gz", gzip.compress(as_csv(rows))),
    ):
        options = {"reinit_weights": True, "max_steps": 2, "sequence_len": 16, "output_dir": f"out-{name}"}
        result = run(files.job(name).command(2, **options), files.folder)
        assert result.returncode == 0, result.stderr
        weights.append((files.folder / f"out-{name}/model.safetensors").read_bytes())
    assert weights[0] == weights[1]


def test_a_file_that_is_taken_for_a_copy_is_named(files):
    for name in ("set/train.jsonl", "set/test.jsonl"):
        files.write(name, as_lines([{"text": "a"}]))
    assert "leaving out" not in files.job("set").launch(1, "preview").stderr
    files.write("set/train.csv", "text\nb\n")
    files.write("set/train.jsonl.gz", "")
    assert "leaving out 2 files" in files.job("set").launch(1, "preview").stderr


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["log.jsonl", "log.jsonl.1"], "left out, 'log.jsonl.1'"),
        (["data/train-00000-of-00003.jsonl", "data/train-00002-of-00003.jsonl"], "has 2 of the 3 files"),
    ],
)
def test_names_that_prove_a_loss_stop_the_run(files, names, cause):
    for name in names:
        files.write(f"set/{name}", as_lines([{"text": name}]))
    assert cause in files.error("set")
    assert len(files.texts("set", data_files=names, ds_type="json")) == 2


def test_tables_that_are_joined_misnamed_or_stored_by_columns(files):
    one = files.texts(files.write("a.csv", "id,text\n1,a\n"))
    assert files.texts(files.write("b.csv", "id,text\n1,a\n" * 2)) == one * 2
    for header in ("id,Text", "id|text"):
        assert "holds CSV" in files.error(files.write("c.txt", header + "\n"))
    assert 'orient="records"' in files.error(files.write("d.json", '{"text":{"0":"a","1":"b"}}'))
