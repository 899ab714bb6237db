"""Memory follows the stage, not the size of the model's files or of the corpus."""

from harness import PROSE, TINY_LLAMA, Job, random_rows, write_model_config, write_rows
from process_cost import cost_of

MIB = 1 << 20


def largest_rank_bytes(job, ranks, **overrides):
    return cost_of(job.command(ranks, **overrides), job.folder, timeout_s=300).peak_bytes


def test_no_rank_ever_holds_a_whole_model_in_stage_3(tmp_path):
    model = write_model_config(
        tmp_path / "model", hidden_size=256, intermediate_size=1024, num_hidden_layers=64
    )
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(8, 100, 8))
    job = Job(
        tmp_path,
        base_model=model,
        datasets=[{"path": rows}],
        sequence_len=8,
        bf16=False,
        max_steps=1,
        optimizer_state="bf16",
        save_strategy="no",
        zero_stage=3,
    )
    saved = job.train(reinit_weights=True, output_dir="saved")
    model_bytes = (saved / "model.safetensors").stat().st_size
    # Weights, gradients and moments are 3 times the file, and a rank has an eighth of them.
    assert 3 * model_bytes / 8 < largest_rank_bytes(job, 8, base_model=saved) < model_bytes


def test_a_larger_corpus_takes_no_more_memory(tmp_path):
    datasets = [{"path": "text.txt", "type": "completion"}]
    job = Job(
        tmp_path, base_model=TINY_LLAMA, reinit_weights=True, datasets=datasets, sequence_len=16, max_steps=1
    )
    peaks = []
    for copies in (100, 4000):
        (tmp_path / "text.txt").write_text(PROSE.read_text() * copies)
        peaks.append(largest_rank_bytes(job, 1, output_dir=copies))
    assert peaks[1] < peaks[0] + 20 * MIB  # The tokens alone are over 60 MiB.
