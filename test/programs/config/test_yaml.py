"""A config with anchors, aliases and merge keys means what PyYAML reads in it."""

import json
import random

import pytest
import yaml
from harness import TINY_LLAMA, Job, write_rows

TOP = {
    "sequence_len": [16, 24, 48],
    "micro_batch_size": [1, 2, 3],
    "zero_stage": [1, 2, 3],
    "bf16": [True, False],
}
DATASET = {"field": ["one", "other"], "path": ["a.jsonl", "b.jsonl"]}


class Writer:
    """Writes mappings that merge earlier ones, in every way that YAML has."""

    def __init__(self, generator, prefix, choices):
        self.generator, self.prefix, self.choices = generator, prefix, choices
        self.anchors = []

    def source(self, depth):
        if self.anchors and (depth == 0 or self.generator.random() < 0.7):
            return "*" + self.generator.choice(self.anchors)
        return self.mapping(depth - 1)

    def entries(self, depth):
        keys = self.generator.sample(sorted(self.choices), self.generator.randint(0, 2))
        keys += ["<<"] * (self.generator.choice([0, 1, 1, 2]) if depth > 0 else 0)
        self.generator.shuffle(keys)
        for key in keys:
            if key != "<<":
                yield f"{key}: {self.generator.choice(self.choices[key])}"
            elif self.generator.random() < 0.5:
                yield f"<<: {self.source(depth)}"
            else:
                yield f"<<: [{', '.join(self.source(depth) for _ in range(3))}]"

    def mapping(self, depth):
        text = ", ".join(self.entries(depth))
        self.anchors.append(f"{self.prefix}{len(self.anchors)}")
        return f"&{self.anchors[-1]} {{{text}}}"


def draw_config(generator):
    top, data = Writer(generator, "top", TOP), Writer(generator, "data", DATASET)
    lines = [f"base_model: {TINY_LLAMA}", "learning_rate: 0.1", "reinit_weights: true"]
    lines += [f"x-{index}: {writer.mapping(2)}" for index, writer in enumerate([top, data, top, data])]
    lines += [*top.entries(2), "datasets:"]
    for _ in range(2):
        lines += ["  - <<: {path: a.jsonl, type: completion, field: one}"]
        lines += [f"    {entry}" for entry in data.entries(2)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("seed", range(12))
def test_a_config_means_what_pyyaml_reads(tmp_path, seed):
    for name in "ab":
        write_rows(tmp_path / f"{name}.jsonl", [{"one": f"One {name}. " * 9, "other": f"Other {name}. " * 9}])
    text = draw_config(random.Random(seed))
    flat = {key: value for key, value in yaml.safe_load(text).items() if not key.startswith("x-")}
    job, meanings = Job(tmp_path), []
    for config in (text, json.dumps(flat)):
        (tmp_path / "train.cfg").write_text(config)
        plan = job.launch(1, "plan", "--json", "--ranks=2", memory="8GiB")
        assert plan.returncode == 0, plan.stderr
        meanings.append((job.samples(), json.loads(plan.stdout)["memory"]))
    assert meanings[0] == meanings[1]
