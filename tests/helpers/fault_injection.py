"""Functions that kill a training process. With its other arguments bound, each is a `prepare` of `launch_processes`."""

import os
import signal
import threading

import torch

from erasing_app.callbacks.step_seeding import StepSeeding


def send_signal_after_step(step, target_rank, seconds, signal_number, rank):
    """Send `signal_number` to `target_rank`, `seconds` after it starts step `step` or a later one."""
    on_batch_start = StepSeeding.on_train_batch_start
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal_number))

    def start_timer(self, trainer, *arguments):
        on_batch_start(self, trainer, *arguments)
        if rank == target_rank and trainer.global_step + 1 >= step and timer.ident is None:
            timer.start()

    StepSeeding.on_train_batch_start = start_timer


def kill_during_save(complete_save_count, rank):
    """Kill the process halfway through the checkpoint that follows `complete_save_count` complete ones."""
    save = torch.save
    remaining = list(range(complete_save_count))

    def save_and_truncate(checkpoint, file, **options):
        save(checkpoint, file, **options)
        if hasattr(file, "name"):
            if not remaining:
                file.truncate(file.tell() // 2)
                signal.raise_signal(signal.SIGKILL)
            remaining.pop()

    torch.save = save_and_truncate
