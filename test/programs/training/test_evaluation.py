"""test_datasets, eval_strategy, the best model, early stopping and generate_samples."""

import json
import random
import re
import shutil
from types import SimpleNamespace

import pytest
from harness import checkpoints_in, logged, random_rows, run, write_rows
from overfitting import LORA, STEPS, evaluations, overfitting_job, state_of, weights_of

PATIENCE = 3


def expected_end(losses, patience, interval=1):
    """The best step, and the step at which the run stops."""
    steps = [step for step in losses if step > 0 and (step % interval == 0 or step == STEPS)]
    for index, step in enumerate(steps):
        best = min(steps[: index + 1], key=losses.get)
        if index - steps.index(best) == patience:
            return best, step
    return best, STEPS


@pytest.fixture(scope="module", params=[{}, LORA], ids=["full", "lora"])
def plain(request, tmp_path_factory):
    """The run without early stopping, with the checkpoint and the evaluation of every step."""
    job = overfitting_job(tmp_path_factory.mktemp("plain"), **request.param)
    out = job.train(save_steps=1)
    best, stop = expected_end(evaluations(out), PATIENCE)
    assert 2 < best < stop < STEPS
    return SimpleNamespace(
        job=job,
        out=out,
        losses=evaluations(out),
        best=best,
        stop=stop,
        weights=lambda step: weights_of(out / f"checkpoint-{step}"),
    )


def assert_stopped_with_the_best(out, plain):
    state = state_of(out)
    assert (state["global_step"], state["max_steps"]) == (plain.stop, STEPS)
    assert (state["best_global_step"], state["best_metric"]) == (plain.best, plain.losses[plain.best])
    assert state["best_model_checkpoint"] == f"checkpoint-{plain.best}"
    assert weights_of(out) == plain.weights(plain.best)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [(1, {}), (3, {"zero_stage": 3}), (2, {"save_only_model": True}), (1, {"save_from_copy": True})],
)
def test_early_stopping_saves_the_best_weights(plain, tmp_path, ranks, keys):
    out = plain.job.train(
        ranks,
        output_dir=tmp_path,
        early_stopping_patience=PATIENCE,
        save_steps=100,
        save_total_limit=1,
        **keys,
    )
    assert_stopped_with_the_best(out, plain)
    assert checkpoints_in(out) == [plain.best, plain.stop]
    assert weights_of(out / f"checkpoint-{plain.stop}") == plain.weights(plain.stop)


def test_any_intervals_and_limits_give_the_best_model_and_the_right_checkpoints(plain, tmp_path):
    generator = random.Random(0)
    for case in range(6):
        patience, interval, save_steps, limit = (generator.randint(1, most) for most in (5, 4, 7, 4))
        keys = {"eval_steps": interval, "save_steps": save_steps, "save_total_limit": limit}
        out = plain.job.train(output_dir=tmp_path / str(case), early_stopping_patience=patience, **keys)
        best, stop = expected_end(plain.losses, patience, interval)
        others = sorted({*range(save_steps, stop, save_steps), stop} - {best})
        assert checkpoints_in(out) == sorted({best, stop, *others[::-1][: limit - 1]}), keys
        assert weights_of(out) == plain.weights(best), keys


def test_a_resume_from_any_step_ends_like_an_uninterrupted_run(plain, tmp_path):
    keys = {"early_stopping_patience": PATIENCE, "save_steps": 1}
    whole = plain.job.train(output_dir=tmp_path / "whole", **keys)
    for step in range(plain.best - 1, plain.stop + 1):
        out = tmp_path / str(step)
        for kept in {min(step, plain.best), step}:
            shutil.copytree(whole / f"checkpoint-{kept}", out / f"checkpoint-{kept}")
        plain.job.train(1 + step % 2, output_dir=out, auto_resume_from_checkpoints=True, **keys)
        assert_stopped_with_the_best(out, plain)
        assert evaluations(out) == evaluations(whole)

    named = whole / f"checkpoint-{plain.best + 1}"
    elsewhere = plain.job.train(output_dir=tmp_path / "elsewhere", resume_from_checkpoint=named, **keys)
    assert_stopped_with_the_best(elsewhere, plain)


def test_a_run_that_has_stopped_trains_on_only_with_more_patience(plain, tmp_path):
    keys = {"output_dir": tmp_path, "auto_resume_from_checkpoints": True}
    plain.job.train(early_stopping_patience=PATIENCE, **keys)
    before = checkpoints_in(tmp_path)
    again = plain.job.launch(early_stopping_patience=PATIENCE, **keys)
    assert again.returncode == 0, again.stderr
    assert f"stopped early at step {plain.stop} of {STEPS}" in again.stderr
    assert "tokens/s" not in again.stderr
    assert_stopped_with_the_best(tmp_path, plain)
    assert checkpoints_in(tmp_path) == before
    assert not list(tmp_path.glob("superseded-*"))

    longer = plain.job.launch(early_stopping_patience=PATIENCE + 2, **keys)
    assert "early_stopping_patience changed since the checkpoint" in longer.stderr
    assert state_of(tmp_path)["global_step"] == expected_end(plain.losses, PATIENCE + 2)[1]


@pytest.mark.parametrize("damage", ["missing", "flipped bit"])
def test_without_its_best_checkpoint_a_run_fails_and_writes_no_model(plain, tmp_path, damage):
    keys = {"early_stopping_patience": PATIENCE, "save_steps": 1}
    whole = plain.job.train(output_dir=tmp_path / "whole", **keys)
    out, best = tmp_path / "out", f"checkpoint-{plain.best}"
    shutil.copytree(whole / f"checkpoint-{plain.best + 1}", out / f"checkpoint-{plain.best + 1}")
    if damage == "flipped bit":
        [path] = shutil.copytree(whole / best, out / best).glob("*model.safetensors")
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        path.write_bytes(data)
    result = plain.job.launch(output_dir=out, auto_resume_from_checkpoints=True, **keys)
    assert result.returncode == 1
    assert re.search(f"cannot save the best model: .*{best}.*Nothing is lost", result.stderr)
    assert ("the best checkpoint so far is missing" in result.stderr) == (damage == "missing")
    assert not list(out.glob("*.safetensors"))

    shutil.copytree(whole / best, out / best, dirs_exist_ok=True)
    plain.job.train(output_dir=out, auto_resume_from_checkpoints=True, **keys)
    assert_stopped_with_the_best(out, plain)


def test_other_validation_data_restarts_the_comparison(plain, tmp_path):
    keys = {"output_dir": tmp_path, "early_stopping_patience": PATIENCE, "auto_resume_from_checkpoints": True}
    plain.job.train(**keys)
    result = plain.job.launch(test_datasets=json.dumps([{"path": "rows.jsonl"}]), **keys)
    assert result.returncode == 0, result.stderr
    assert "test_datasets changed since the checkpoint" in result.stderr
    assert f"only among the evaluations after step {plain.stop}" in result.stderr
    best = state_of(tmp_path)["best_global_step"]
    assert best > plain.stop
    assert weights_of(tmp_path) == plain.weights(best)


def test_a_finished_run_has_no_best_model_to_load_unless_it_kept_one(plain, tmp_path):
    last = plain.out / f"checkpoint-{STEPS}"
    assert state_of(last)["best_model_checkpoint"] is None
    result = plain.job.launch(output_dir=tmp_path, resume_from_checkpoint=last, load_best_model_at_end=True)
    assert result.returncode == 2
    assert "none is the best" in result.stderr


def test_the_keys_that_choose_the_best_model(plain, tmp_path):
    steps = range(1, STEPS + 1)
    lowest, highest = min(steps, key=plain.losses.get), max(steps, key=plain.losses.get)
    out = plain.job.train(output_dir=tmp_path / "kept", metric_for_best_model="eval_ppl", save_total_limit=2)
    assert state_of(out)["best_metric"] == logged(out, "eval_ppl")[lowest]
    assert (checkpoints_in(out), weights_of(out)) == ([lowest, STEPS], plain.weights(STEPS))

    out = plain.job.train(
        output_dir=tmp_path / "highest", load_best_model_at_end=True, greater_is_better=True
    )
    assert (state_of(out)["global_step"], weights_of(out)) == (STEPS, plain.weights(highest))

    out = plain.job.train(output_dir=tmp_path / "best", save_strategy="best", save_steps="")
    records = [step for step in steps if step == min(steps[:step], key=plain.losses.get)]
    assert checkpoints_in(out) == [*records, STEPS]


def test_an_equal_loss_is_no_improvement(tmp_path):
    out = overfitting_job(tmp_path, learning_rate=0, early_stopping_patience=2).train()
    assert (state_of(out)["best_global_step"], state_of(out)["global_step"]) == (1, 3)


def test_test_datasets_give_the_losses_of_the_same_samples_held_out(tmp_path):
    job = overfitting_job(tmp_path, shuffle_merged_datasets=False, max_steps=3)
    both = json.dumps([{"path": "rows.jsonl"}, {"path": "test.jsonl"}])
    held_out = job.train(output_dir="held", datasets=both, test_datasets="[]", val_set_size=11)
    halves = [{"path": "test.jsonl", "split": split} for split in ("train[:4]", "train[4:]")]
    assert evaluations(job.train(2, test_datasets=json.dumps(halves))) == evaluations(held_out)
    assert list(evaluations(held_out)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"eval_strategy": "epoch"}, [0, 2, 4, 6, 7]),
        ({"eval_strategy": "steps", "eval_steps": 5}, [0, 5, 7]),
        ({"evaluation_strategy": "steps", "eval_steps": None, "logging_steps": 3}, [0, 3, 6, 7]),
        ({"eval_strategy": "no"}, []),
        ({"eval_strategy": False, "evaluation_strategy": "steps"}, []),
    ],
)
def test_eval_strategy(tmp_path, keys, steps):
    assert list(evaluations(overfitting_job(tmp_path, max_steps=7, **keys).train())) == steps


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"val_set_size": 2}, "both give the validation data"),
        ({"test_datasets": None, "early_stopping_patience": 2}, "set val_set_size or test_datasets"),
        ({"eval_strategy": "no", "load_best_model_at_end": True}, "set eval_strategy to steps or epoch"),
        ({"save_strategy": "no", "early_stopping_patience": 2}, "set save_strategy: best"),
        ({"metric_for_best_model": "accuracy"}, "eval_loss"),
        ({"early_stopping_patience": -1}, "early_stopping_patience"),
        ({"test_datasets": "test.jsonl"}, "a list of entries"),
        ({"test_datasets": [{"path": "absent.jsonl"}]}, "absent.jsonl"),
        ({"test_datasets": [{"path": "test.jsonl", "type": "alpaka"}]}, "alpaka"),
        ({"generation_top_p": 2}, "at most 1"),
    ],
)
def test_a_config_that_cannot_work_is_refused_before_step_1(tmp_path, keys, message):
    result = overfitting_job(tmp_path, **keys).launch()
    assert result.returncode == 2
    assert message in result.stderr
    assert not checkpoints_in(tmp_path / "out")


def test_generated_samples_change_no_bit_and_are_the_same_at_any_number_of_ranks(plain, tmp_path):
    shown = []
    for ranks, stage in [(1, 2), (3, 3)]:
        out = tmp_path / str(ranks)
        keys = {"generate_samples": True, "num_generation_samples": 4, "generation_max_new_tokens": 5}
        result = plain.job.launch(ranks, output_dir=out, zero_stage=stage, eval_steps=10, **keys)
        assert result.returncode == 0, result.stderr
        assert weights_of(out) == plain.weights(STEPS)
        shown.append(
            re.findall(r"sample (\d) at step (\d+)\n  prompt: +(.*)\n  generated: (.*)", result.stderr)
        )
    assert shown[0] == shown[1]
    prompts = [row["input_ids"][: len(row["input_ids"]) // 2] for row in random_rows(4, 12, 12, seed=1)]
    assert [(int(number), int(step), json.loads(prompt)) for number, step, prompt, _ in shown[0]] == [
        (index + 1, step, prompt) for step in (0, 10, 20, 30) for index, prompt in enumerate(prompts)
    ]
    assert max(len(json.loads(sample[3])) for sample in shown[0]) == 5


def test_evaluate_repeats_the_losses_of_training(plain):
    def measured(*words, ranks=1, **keys):
        result = plain.job.launch(ranks, "evaluate", "--json", *words, **keys)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    result = measured()
    targets = sum(label >= 0 for row in random_rows(11, 12, 12, seed=1) for label in row["labels"][1:])
    assert (result["eval_loss"], result["eval_samples"], result["eval_tokens"]) == (
        plain.losses[STEPS],
        11,
        targets,
    )
    assert measured(ranks=3, zero_stage=3) == result
    assert measured("--base")["eval_loss"] == measured(output_dir="unused")["eval_loss"] == plain.losses[0]
    assert measured("--model", "out/checkpoint-7")["eval_loss"] == plain.losses[7]
    key = "base_model" if (plain.out / "config.json").exists() else "lora_model_dir"
    assert measured(**{key: "out/checkpoint-9"})["eval_loss"] == plain.losses[9]

    both = measured("--training-data")
    assert both.items() > result.items()
    assert both["train_loss"] == measured(test_datasets="[]")["train_loss"] < result["eval_loss"]
    assert not (plain.job.folder / "unused").exists()


def test_evaluate_holds_out_the_samples_that_training_did(tmp_path):
    rows = write_rows(tmp_path / "more.jsonl", random_rows(20, 12, 12))
    job = overfitting_job(
        tmp_path, datasets=[{"path": rows}], test_datasets=None, val_set_size=0.25, max_steps=2
    )
    loss = evaluations(job.train())[2]
    assert re.fullmatch(f"validation loss {loss:.4f}, .* of 5 samples\n", job.launch(1, "evaluate").stdout)


def test_evaluate_names_the_ways_out_if_there_is_no_result(plain, tmp_path):
    shutil.copytree(plain.out / "checkpoint-4", tmp_path / "checkpoint-4")
    for words, message in [
        ([f"--output_dir={tmp_path}"], f"--model {tmp_path}/checkpoint-4"),
        (["--model", "absent"], "has no config.json or adapter_config.json"),
        (["--model", "out", "--base"], "excludes"),
        (["--datasets=", "--test_datasets=[]"], "no data to evaluate on"),
    ]:
        result = plain.job.launch(1, "evaluate", *words)
        assert (result.returncode, result.stdout) == (2, "")
        assert message in result.stderr


def test_a_folder_is_tested_on_its_test_split(plain, tmp_path):
    shutil.copy(plain.job.folder / "rows.jsonl", tmp_path / "train.jsonl")
    shutil.copy(plain.job.folder / "test.jsonl", tmp_path / "test.jsonl")
    folder = json.dumps([{"path": str(tmp_path)}])
    out = plain.job.train(output_dir=tmp_path.with_suffix(".out"), test_datasets=folder, max_steps=1)
    assert evaluations(out)[0] == plain.losses[0]


def test_a_best_that_cannot_be_saved_leaves_the_previous_one(plain, tmp_path):
    (tmp_path / "small").mkdir()
    if run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "small"], tmp_path).returncode != 0:
        pytest.skip("this user may not mount a file system")
    # There is room for the first checkpoint and the model, but not for a second checkpoint as well.
    checkpoint_bytes = sum(path.stat().st_size for path in (plain.out / "checkpoint-1").iterdir())
    size = int(1.9 * checkpoint_bytes) + len(plain.weights(1))
    mount = f"cd {plain.job.folder} && mount -t tmpfs -o size={size} none $0"
    script = mount + ' && "$@"; status=$?; cp -r $0 $0.copy; exit $status'
    small = tmp_path / "small"
    command = plain.job.command(1, output_dir=small, load_best_model_at_end=True, save_steps=100)
    result = run(["unshare", "-rm", "sh", "-c", script, small, *command], tmp_path)
    assert result.returncode == 1, result.stderr
    best = min((step for step in plain.losses if step > 0), key=plain.losses.get)
    assert f"the checkpoint of the best step, {best}, could not be saved" in result.stderr
    assert f"step {plain.best} had the best evaluation" in result.stderr
    # The last step's weights are still in memory, so they need no checkpoint.
    assert weights_of(tmp_path / "small.copy") == plain.weights(min(1, STEPS, key=plain.losses.get))
