"""test/make_golden_models.py reproduces the stored golden models, and makes new ones that zrun matches."""

import json
import shutil

import make_golden_models as script
import pytest
from golden import Golden
from harness import MODELS, read_tensors, relative_error

NAMES = [*script.MODELS, *script.ADAPTERS]


def figures_in(folder):
    """Every value of expected.json by its path, without the versions of the libraries."""

    def flatten(value, path):
        if not isinstance(value, dict | list):
            return {path: value}
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            key: leaf for name, child in children for key, leaf in flatten(child, f"{path}/{name}").items()
        }

    return flatten(json.loads((folder / "expected.json").read_text()) | {"made_with": None}, "")


def test_the_script_knows_every_golden_model():
    assert sorted(NAMES) == sorted(path.parent.name for path in MODELS.glob("*/expected.json"))


@pytest.mark.parametrize("name", NAMES)
def test_the_stored_weights_and_batch_give_the_stored_figures(tmp_path, name):
    """The limits allow for another processor's rounding."""
    made, stored = script.make(name, shutil.copytree(MODELS, tmp_path / "models")), MODELS / name
    assert figures_in(made) == pytest.approx(figures_in(stored), rel=2e-5)
    for path in stored.rglob("*.safetensors"):
        got, want = read_tensors(made / path.relative_to(stored)), read_tensors(path)
        assert got.keys() == want.keys()
        assert max(relative_error(got[key], want[key]) for key in want) < 1e-5
    for path in stored.rglob("config.json"):
        got, want = (json.loads(file.read_text()) for file in (made / path.relative_to(stored), path))
        assert got | {"transformers_version": None} == want | {"transformers_version": None}


@pytest.mark.parametrize("name", ["olmo2", "llama-lora"])
def test_zrun_matches_a_newly_drawn_model(tmp_path, name):
    if name in script.ADAPTERS:
        script.make(script.ADAPTERS[name], tmp_path)
    folder = str(script.make(name, tmp_path))
    assert figures_in(tmp_path / name).keys() == figures_in(MODELS / name).keys()
    Golden(tmp_path, folder).check(1)
    Golden(tmp_path, folder, packed=True).check_packed(1, output_dir="packed")
