"""Runs `toolkit` commands in forks of itself, which spares each one the imports.

Each line on stdin is a request. The answer is the command's exit status.
"""

import json
import os
import sys

from toolkit.cli import main

for line in iter(sys.stdin.readline, ""):
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    request = json.loads(line)
    for descriptor, path in enumerate(request["streams"]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.path[0] = request["cwd"]
    sys.argv[1:] = request["args"]
    sys.orig_argv[1:] = ["-m", "toolkit", *request["args"]]
    main()
