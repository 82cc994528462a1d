"""`python -m erasing_app`, the form that `torchrun -m` takes."""

from erasing_app.cli import run_process

if __name__ == "__main__":
    run_process()
