def test_an_ascii_terminal_gets_escapes_and_no_crash(cli, write):
    done = cli("show", write("a.json", '{"name": "é"}'), env={"PYTHONIOENCODING": "ascii"})
    assert "name : '\\xe9'" in done.stdout


def test_a_users_control_characters_do_not_reach_the_terminal(cli):
    done = cli("run", "\x1b[2Jgone.py")
    assert done.returncode == 2
    assert "gone.py" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_file_that_cannot_be_written_is_a_message_and_no_traceback(cli, repo, write):
    write("file", "")
    done = cli("report", repo / "tests/runs/samples/v1/run", "--html", "file/page.html")
    assert done.returncode == 2
    assert done.stderr.startswith("error: ")
