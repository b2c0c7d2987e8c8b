"""Programs in real processes: under a real launcher, or forked from a server that has already imported torch.

A new interpreter spends seconds on imports, so only the tests of launchers and of start-up use one.
"""

import gc
import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

from helpers import ROOT, to_flags

TIMEOUT_SECONDS = 240
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["helpers", "torch._dynamo", "torchvision", "wandb", "pandas"])


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def build_launcher(processes, *extra, port=None):
    config = ROOT / "launch/accelerate" / ("cpu-ranks.yaml" if processes > 1 else "one-gpu.yaml")
    options = {"config_file": config, "num_processes": processes, "main_process_port": port or find_free_port()}
    return [sys.executable, "-m", "accelerate.commands.launch", "--quiet", *to_flags(options), *extra]


def start_cli(args, prefix, fault=None, env=None, cwd=None):
    """The command line in a new interpreter, which `prefix` starts. `fault` is as faulty.py describes."""
    program = [ROOT / "tests/faulty.py", json.dumps(fault)] if fault else ["-m", "iwae_dist"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = list(map(str, [*prefix, *program, *args]))
    return subprocess.Popen(command, env=os.environ | (env or {}), cwd=cwd, text=True, **pipes)


def wait_for_exit(process, exit_code=0):
    try:
        out, err = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    return check_exit_code(subprocess.CompletedProcess(process.args, process.returncode, out, err), exit_code)


def check_exit_code(result, exit_code):
    """An `exit_code` of None stands for any failure."""
    assert result.returncode != 0 if exit_code is None else result.returncode == exit_code, (
        result.stdout + result.stderr
    )
    return result


def run_cli(args, exit_code=0, prefix=None, fault=None, **options):
    """As `start_cli` with a `prefix`, and as `run_script` without one."""
    if prefix:
        return wait_for_exit(start_cli(args, prefix, fault, **options), exit_code)
    program = [ROOT / "tests/faulty.py", json.dumps(fault)] if fault else [ROOT / "iwae_dist/__main__.py"]
    return run_script([*program, *args], exit_code, **options)


def run_script(argv, exit_code=0, ranks=1, env=None, cwd=None):
    """A Python file in forked processes, with a launcher's variables. The first rank to fail ends the others."""
    env, argv = os.environ | (env or {}), list(map(str, argv))
    group = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RESTART_COUNT": 0}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    with TemporaryDirectory() as directory:
        outputs, running, returncode = [Path(directory, name) for name in ("stdout", "stderr")], {}, 0
        for rank in range(ranks):
            rank_env = env | group | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else env
            process = FORK_SERVER.Process(target=execute_script, args=(argv, rank_env, cwd or os.getcwd(), outputs))
            process.start()
            running[process.sentinel] = process
        try:
            while running and not returncode:
                finished = wait(list(running), TIMEOUT_SECONDS)
                assert finished, f"{argv} did not end in {TIMEOUT_SECONDS} seconds"
                (process := running.pop(finished[0])).join()
                returncode = process.exitcode
        finally:
            for process in running.values():
                process.kill()
                process.join()
        return check_exit_code(subprocess.CompletedProcess(argv, returncode, *map(Path.read_text, outputs)), exit_code)


def execute_script(argv, env, cwd, outputs):
    gc.freeze()  # a collection would write to, and so copy, every page shared with the server
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in env.items()})
    os.chdir(cwd)
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
