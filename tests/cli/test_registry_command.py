def test_a_configs_entries_are_listed_with_place_summary_and_arguments(cli, repo):
    listing = cli("registry", "--config", repo / "configs/quickstart.py").stdout
    for expected in ("ByteModel", "quickstart.py:", "Predicts a byte", "dim=96", "seq_ordering="):
        assert expected in listing
    assert "\x1b" not in listing


def test_an_unknown_name_exits_2_with_a_suggestion(cli):
    done = cli("registry", "MapDatset")
    assert done.returncode == 2
    assert "Did you mean 'MapDataset'" in done.stderr
