def test_a_nan_is_in_the_last_words_and_the_report_and_so_are_skipped_tags(cli, loops, report):
    poisoned = "np.full((1, 1), np.nan if n == 5 else n, np.float32)"
    loops.write_text(loops.read_text().replace("np.full((1, 1), n, np.float32)", poisoned))
    done = cli("run", loops, "epochs=1", "--dir=run")
    assert done.returncode == 0
    assert "Done, but total is NaN at step 3".lower() in done.stdout.lower()
    facts = report()
    assert (facts["nan"]["step"], facts["nan"]["tags"]) == (3, ["seq-4", "seq-5"])
    assert "toolkit replay run --isolate" in facts["next"]
    assert "toolkit replay run --isolate" in cli("report", "run").stdout

    assert cli("resume", "run", "--skip=seq-5").stdout.splitlines()[-1] == "Done: run"
    assert (report()["nan"], report()["skipped"]) == (None, {"loader": ["seq-5"]})
    assert "skipping seq-5" in cli("report", "run").stdout
