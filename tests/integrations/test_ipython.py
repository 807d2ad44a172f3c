import pytest

pytest.importorskip("IPython")

DEFINITION = "def pick(rows, index): return rows[index]"
FAILURE = "pick(['<b>'], 6 * 7)"


def test_the_terminal_gets_reports_and_the_debugger_works(python, tmp_path):
    cells = ["%load_ext toolkit", DEFINITION, FAILURE, "%debug", "p index + 1", "q"]
    cells += ["raise ExceptionGroup('two', [OSError(pick([1], 0))])", "%absent"]
    cells += ["%unload_ext toolkit", "pick([], 7 * 7)"]
    result = python(
        *("-m", "IPython", "--simple-prompt", "--HistoryManager.enabled=False"),
        input="\n".join(cells) + "\n",
        env={"IPYTHONDIR": str(tmp_path)},
    )
    assert 'File "Cell In[2]", line 1, in pick' in result.stdout
    assert result.stdout.count("local  index = 42") == 1
    assert "run_code" not in result.stdout
    assert "ipdb> 43" in result.stdout
    assert "+-- 1 of 1" in result.stdout
    assert "Exception Group Traceback" not in result.stderr
    assert "`%absent` not found" in result.stderr
    assert "local  index = 49" not in result.stdout


def test_a_notebook_gets_html_and_the_cell_still_fails(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(cwd=tmp_path)
    client, messages = manager.blocking_client(), []
    try:
        client.start_channels()
        client.wait_for_ready(200)
        for cell in ("%load_ext toolkit", DEFINITION, FAILURE):
            reply = client.execute_interactive(cell, output_hook=messages.append, timeout=200)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    outputs = {message["msg_type"]: message["content"] for message in messages}
    assert (reply["content"]["status"], reply["content"]["ename"]) == ("error", "IndexError")
    assert outputs["error"]["traceback"] == ["IndexError: list index out of range"]
    html = outputs["display_data"]["data"]["text/html"]
    assert "<th>index</th><td>42</td>" in html
    assert "&lt;b&gt;" in html
    assert "Cell In[2]" in html
    assert ":root" not in html
    assert "body {" not in html
