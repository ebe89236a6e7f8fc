"""Starts the two ranks of a recipe as torchrun would, but forks them from a process
that has imported the framework already, which takes most of a short run's time.

Usage: ranks.py FIFO MODULE... Each line in the FIFO is the JSON of a log file, an
environment and a command line. The ranks' process IDs are printed in reply.
"""

import importlib
import json
import os
import runpy
import signal
import sys
import traceback


def run_rank(rank: int, log: str, env: dict[str, str], argv: list[str]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2",
                      MASTER_ADDR="127.0.0.1", TORCHELASTIC_RUN_ID="none")
    sys.argv = argv
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except BaseException:  # a signal's handler may raise anything
        traceback.print_exc()
    os._exit(0)


def main() -> None:
    for name in sys.argv[2:]:
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with open(sys.argv[1], encoding="utf-8") as orders:
        for line in orders:
            order, pids = json.loads(line), []
            for rank in range(2):
                pids.append(os.fork())
                if pids[-1] == 0:
                    run_rank(rank, order["Log"], order["Env"], order["Argv"])
            print("ranks", *pids, flush=True)


main()
