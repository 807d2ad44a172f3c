"""`toolkit check` finds options that cannot hold together, and reads no data for it."""

import pytest

GONE = "{class: HDFDataset, files: gone.hdf}"


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (f"SplitDataset, dataset: {GONE}, part: train, valid: 0.6, test: 0.6", "leave nothing"),
        (f"SplitDataset, _args_: [{GONE}, test], test: 0.9, seq_list_filter_file: a", "less than"),
        (f"Loader, dataset: {GONE}", "nothing limits a batch"),
        (f"Loader, dataset: {GONE}, batch_size: 2, min_chunk_size: 2", "without chunking"),
        (f"Loader, dataset: {GONE}, batch_size: 2, pack: 8, pad_side: left", "Remove pad_side"),
        (f"Loader, dataset: {GONE}, batch_size: 2, rank: 2, world_size: 2", "rank from 0 to 1"),
        (f"CachedDataset, dataset: {GONE}, max_bytes: 9, dir: cache", "only one kind"),
        (f"CombinedDataset, datasets: [{GONE}], weights: [1], balance: a", "cannot both hold"),
        (f"PostprocessingDataset, dataset: {GONE}", "found neither"),
        ("HDFDataset, files: gone.hdf, partition_epoch: 2, repeat_epoch: 2", "repeat_epoch"),
        ("TokenDataset, files: gone.bin, separator: 0, length: 8", "give `separator`"),
        ("FolderDataset, root: gone, size: 0", "size must be 1 or more"),
    ],
)
def test_options_that_exclude_each_other_are_a_fault(command, write, call, fault):
    status, output = command("check", write("a.yaml", f"data: {{class: {call}}}"))
    assert status == 2
    assert "data (" in output
    assert fault in output


@pytest.mark.parametrize(
    "call",
    [
        f"SplitDataset, dataset: {GONE}, part: train, valid: 0.4, test: 0.4",
        f"Loader, dataset: {GONE}, batch_size: 2, world_size: 4, device: cuda",
        f"Loader, dataset: {GONE}, min_chunk_size: 2, _partial_: true",
        f"CachedDataset, dataset: {GONE}, dir: cache",
        f"PostprocessingDataset, dataset: {GONE}, map_seq: {{class: os.abort, _partial_: true}}",
        "TableDataset, files: [a.yaml, b.csv], estimated_num_seqs: 3",
        "FolderDataset, root: .",
        "LmDataset, corpus_file: a.yaml, orth_symbols_file: a.yaml",
        "Vocabulary, vocab_file: a.yaml",
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_needs_data_or_a_launcher_is_left_to_the_run(command, write, tmp_path, call):
    status, output = command("check", write("a.yaml", f"data: {{class: {call}}}"))
    assert status == 0, output
    assert [file.name for file in tmp_path.iterdir()] == ["a.yaml"]
