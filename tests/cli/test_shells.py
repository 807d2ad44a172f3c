"""Tab in real shells, after `toolkit --install-completion`. One that is missing is skipped."""

import os
import pty
import select
import shutil
import subprocess
import sys

import pytest

CONFIG = """
from toolkit import params

def train(files: str = "", epochs: int = 3): ...
def config(): return params.of(train)
def long(p): p.epochs = 9
"""
# Each shell's start-up file, in which Ctrl-T writes the line down and clears it.
SHELLS = {
    "bash": (".bashrc", r"""bind -x '"\C-t": echo "$READLINE_LINE" >> lines; READLINE_LINE='"""),
    "zsh": (".zshrc", 'f() { print -r -- "$BUFFER" >> lines; BUFFER= }; zle -N f; bindkey ^T f'),
    "fish": (".config/fish/config.fish", r"bind \ct 'commandline >> lines; commandline -r \'\''"),
}
COMPLETED = {
    "toolkit run tuned.py ep": "toolkit run tuned.py epochs=",
    "toolkit run tuned.py:long epochs=1 f": "toolkit run tuned.py:long epochs=1 files=",
    "toolkit run tuned.py files=data/tr": "toolkit run tuned.py files=data/train.hdf ",
}


@pytest.mark.processes
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_keys_and_files_from_its_first_use(shell, write, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed.")
    write("bin/toolkit", f'#!/bin/sh\nexec {sys.executable} -m toolkit "$@"').chmod(0o755)
    write("tuned.py", CONFIG)
    write("data/train.hdf", "")
    write(*SHELLS[shell])
    lines = write("lines", "")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG", "ZD"))}
    env |= {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:{env['PATH']}", "TERM": "dumb"}
    install = [shell, "-c", "toolkit --install-completion; true"]
    subprocess.run(install, env=env, cwd=tmp_path, check=True)

    terminal, inside = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], inside)
    options = {"env": env, "cwd": tmp_path, "preexec_fn": lambda: os.login_tty(0), **streams}
    with subprocess.Popen([shell, "-i"], **options) as process:
        try:
            for done, typed in enumerate(COMPLETED):
                os.write(terminal, f"{typed}\t\x14".encode())
                while lines.read_text().count("\n") == done:
                    if select.select([terminal], [], [], 0.05)[0]:
                        os.read(terminal, 4096)
        finally:
            process.kill()
            os.close(terminal)
            os.close(inside)
    assert lines.read_text().splitlines() == list(COMPLETED.values())
