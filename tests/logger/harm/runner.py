"""Runs each program that stdin names, twice at once: with a Logger, and without.

A program is a fork of this interpreter that carries on as the main script. So it ends as a script
does, with its exit hooks, and whatever distlog imports lazily has not been imported.
"""

import gc
import json
import os
import signal
import sys
import time

import distlog
from tests.logger.harm.programs import PROGRAMS, NoLogger

TIMEOUT = 120


def begin(folder):
    os.setsid()
    os.makedirs(folder)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup ignores this


def exit_code(pid, deadline):
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
    os.killpg(pid, signal.SIGKILL)  # and whatever it left behind
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def serve():
    """Returns only in a child."""
    ways = {"with": distlog.Logger, "without": NoLogger}
    gc.freeze()
    while line := sys.stdin.readline():
        (name, folder), pids = json.loads(line), []
        for way, logger in ways.items():
            pids.append(os.fork())
            if not pids[-1]:
                begin(f"{folder}/{way}")
                return PROGRAMS[name], logger
        deadline = time.monotonic() + TIMEOUT
        print(json.dumps([exit_code(pid, deadline) for pid in pids]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    program, logger = serve()
    program.function(logger, *program.args)
