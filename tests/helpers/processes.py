"""Real processes, started as a launcher would start them, but from one server that has done the slow imports."""

import multiprocessing
import os
import socket

import torch

from erasing_app.cli import main

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["erasing_app.commands.fit", "matplotlib.figure", "torch._dynamo"])


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def create_torchrun_environment(rank, world_size, node_count):
    node, local = divmod(rank, world_size // node_count)
    ranks = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node}
    return ranks | {
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size // node_count,
        "TORCHELASTIC_RUN_ID": "test",
    }


def create_srun_environment(rank, world_size, node_count):
    node, local = divmod(rank, world_size // node_count)
    ranks = {"PROCID": rank, "LOCALID": local, "NODEID": node, "JOB_ID": 1, "JOB_NAME": "test"}
    size = {
        "NTASKS": world_size,
        "NTASKS_PER_NODE": world_size // node_count,
        "STEP_NUM_TASKS": world_size,
        "STEP_NUM_NODES": node_count,
    }
    return {f"SLURM_{name}": value for name, value in (ranks | size).items()}


def launch_processes(*arguments, world_size=1, node_count=1, launcher=create_torchrun_environment, prepare=None):
    """Run a command line in `world_size` processes, each after `prepare(rank)`. Return their exit statuses."""
    shared_environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    environments = [
        shared_environment | launcher(rank, world_size, node_count) if world_size > 1 else shared_environment
        for rank in range(world_size)
    ]
    processes = [
        SERVER.Process(target=_run, args=(arguments, prepare, *rank_and_environment))
        for rank_and_environment in enumerate(environments)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(180)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _run(arguments, prepare, rank, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    if prepare:
        prepare(rank)
    main([str(argument) for argument in arguments])
