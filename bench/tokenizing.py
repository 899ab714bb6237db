"""Times zrun making its token cache from JSON Lines, and the tokenizers library encoding the same lines."""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import string
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizer_kinds import END, train_tokenizer
from tokenizers import Encoding, Tokenizer

TARGET_RATIO = 1.0
DOCUMENT_LINES = 40
BATCH_DOCUMENTS = 1000
LLAMA2_TOKENS = 32_000
SEQUENCE_LEN = 1 << 16  # More than any document has.
CORES = len(os.sched_getaffinity(0))
MODEL_CONFIG = Path(__file__).parents[1] / "examples" / "tiny-llama" / "config.json"
PREVIEW = ["zrun", "preview", "train.cfg", "--json"]


def source_lines() -> Iterator[str]:
    """Code and its prose, from this Python's library and packages. No line comes twice."""
    seen = set()
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        for line in path.read_text(errors="replace").splitlines():
            if len(line) < 200 and line.strip() not in seen:
                seen.add(line.strip())
                yield line


def random_lines() -> Iterator[str]:
    """Words of random letters, so that a tokenizer's word cache never hits."""
    generator = random.Random(0)
    while True:
        yield " ".join(
            "".join(generator.choices(string.ascii_lowercase, k=generator.randint(4, 10))) for _ in range(8)
        )


def documents_of(lines: Iterator[str], megabytes: float) -> list[str]:
    documents = []
    size = 0
    for batch in itertools.batched(lines, DOCUMENT_LINES):
        documents.append("\n".join(batch))
        size += len(documents[-1].encode())
        if size >= megabytes * 1e6:
            return documents
    sys.exit(f"there are only {size / 1e6:.0f} MB of text; lower --megabytes")


def prepare(folder: Path, tokenizer_file: str, documents: list[str]) -> None:
    (folder / "model").mkdir()
    model = json.loads(MODEL_CONFIG.read_text()) | {"vocab_size": 50_000}
    (folder / "model" / "config.json").write_text(json.dumps(model))
    (folder / "model" / "tokenizer.json").write_text(tokenizer_file)
    (folder / "model" / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    config = {
        "base_model": "model",
        "datasets": [{"path": "rows.jsonl", "type": "completion"}],
        "dataset_prepared_path": "cache",
        "sequence_len": SEQUENCE_LEN,
        "threads": CORES,
        "learning_rate": 1e-4,
        "output_dir": "out",
    }
    (folder / "train.cfg").write_text(json.dumps(config))


def library_ids(folder: Path) -> Iterator[list[int]]:
    tokenizer = Tokenizer.from_file(str(folder / "model" / "tokenizer.json"))
    end = tokenizer.get_vocab()[END]
    for encodings in library_batches(tokenizer, folder):
        for encoding in encodings:
            yield encoding.ids if encoding.ids[-1] == end else [*encoding.ids, end]


def library_batches(tokenizer: Tokenizer, folder: Path) -> Iterator[list[Encoding]]:
    with (folder / "rows.jsonl").open() as lines:
        for batch in itertools.batched(lines, BATCH_DOCUMENTS):
            yield tokenizer.encode_batch_fast([json.loads(line)["text"] for line in batch])


def ids_are_equal(folder: Path) -> bool:
    with subprocess.Popen(PREVIEW, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as zrun:
        assert zrun.stdout
        assert zrun.stderr
        ours = (json.loads(line)["input_ids"] for line in zrun.stdout)
        differences: int = sum(got != want for got, want in itertools.zip_longest(ours, library_ids(folder)))
        if zrun.wait() != 0:
            sys.exit(zrun.stderr.read().decode())
    return differences == 0


def time_zrun(folder: Path) -> float:
    """Times the whole process. The cache is written before the first output; a closed pipe then ends zrun."""
    shutil.rmtree(folder / "cache")
    start = time.perf_counter()
    with subprocess.Popen(PREVIEW, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as zrun:
        assert zrun.stdout
        if not zrun.stdout.read(1):
            sys.exit("zrun preview printed no samples")
    return time.perf_counter() - start


def time_library(folder: Path) -> float:
    """Leaves out Python's start-up, and neither converts the ids to lists nor writes them."""
    start = time.perf_counter()
    for _ in library_batches(Tokenizer.from_file(str(folder / "model" / "tokenizer.json")), folder):
        pass
    return time.perf_counter() - start


def describe(rates: list[float]) -> str:
    return f"{statistics.median(rates):.1f}" + f"{min(rates):.1f} to {max(rates):.1f}".rjust(15)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench tokenize", description=__doc__)
    parser.add_argument("--megabytes", type=float, default=20, help="the size of each text")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each program, which alternate")
    arguments = parser.parse_args()
    os.environ.update(RAYON_NUM_THREADS=str(CORES), TOKENIZERS_PARALLELISM="true")

    texts = {
        "Python source": documents_of(source_lines(), arguments.megabytes),
        "random words": documents_of(random_lines(), arguments.megabytes),
    }
    tokenizer_files = {
        "SmolLM2": Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "tokenizer.json")).read_text(),
        "Llama 2 kind": train_tokenizer("llama2", texts["Python source"][::4], LLAMA2_TOKENS).to_str(),
    }

    passed = True
    print(f"MB/s on {CORES} cores")
    print(f"{'':30}{'zrun':>7}{'range':>15}{'tokenizers':>12}{'range':>15}{'ratio':>7}  ids")
    for kind, text in itertools.product(tokenizer_files, texts):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            prepare(folder, tokenizer_files[kind], texts[text])
            equal = ids_are_equal(folder)
            runs = [(time_zrun(folder), time_library(folder)) for _ in range(arguments.repeats)]
        ours, theirs = (
            [arguments.megabytes / seconds for seconds in times] for times in zip(*runs, strict=True)
        )
        ratio = statistics.median(ours) / statistics.median(theirs)
        ids = "equal" if equal else "DIFFER"
        print(f"{kind:15}{text:15}{describe(ours):>22}{describe(theirs):>27}{ratio:7.2f}  {ids}")
        passed &= equal and ratio >= TARGET_RATIO
    print(f"{'met' if passed else 'MISSED'}: {TARGET_RATIO} times tokenizers, with equal ids")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
