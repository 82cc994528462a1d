"""The forward and backward pass of a small network as one CUDA graph, which avoids the kernel launch overhead."""

from collections.abc import Callable, Iterable

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from erasing_app.kernels import enable_cuda_kernels
from erasing_app.structures.batch import Batch

WARMUP_STEP_COUNT = 2
MAX_PIXEL_COUNT = 2**22
"""A batch with more pixels saturates a GPU without a graph, which would only cost memory."""
MAX_PARAMETER_COUNT = 2**24
"""Validation cannot reuse a graph's memory pool, so a larger network is captured only on request."""


class CUDAGraphStep:
    """A training step captured for batches with the shapes of `example_batch`.

    `compute_step_outputs` runs `network` and returns its "loss". Capturing changes no buffer and no random state.
    """

    def __init__(
        self, network: nn.Module, compute_step_outputs: Callable[[Batch], dict[str, Tensor]], example_batch: Batch
    ) -> None:
        self._static_batch = example_batch.map_tensors(Tensor.clone)
        autocast_dtype = torch.get_autocast_dtype("cuda")
        is_autocast_enabled = torch.is_autocast_enabled("cuda")

        def run_step() -> dict[str, Tensor]:
            network.zero_grad()
            with (
                torch.autocast("cuda", autocast_dtype, is_autocast_enabled, cache_enabled=False),
                enable_cuda_kernels(),
            ):
                outputs = compute_step_outputs(self._static_batch)
            outputs["loss"].backward()
            return {name: value.detach() for name, value in outputs.items()}

        saved_buffers = [buffer.clone() for buffer in network.buffers()]
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([example_batch.images.device]), torch.autocast("cuda", enabled=False):
            with torch.cuda.stream(stream):
                for _ in range(WARMUP_STEP_COUNT):
                    run_step()
            # Thread-local, since a DataLoader's thread may pin memory during the capture.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                outputs = run_step()
                self._output_names = list(outputs)
                self._static_outputs = torch.stack(list(outputs.values()))
        self._gradients = [(parameter, parameter.grad) for parameter in network.parameters()]
        for buffer, saved_buffer in zip(network.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)

    @staticmethod
    def supports_cuda_graph_capture(trainer: Trainer, batch: Batch) -> bool:
        """Return whether `batch` is small, and `trainer` neither averages, accumulates nor scales gradients."""
        has_plain_gradients = trainer.world_size == trainer.accumulate_grad_batches == 1 and trainer.scaler is None
        return has_plain_gradients and batch.images[:, 0].numel() <= MAX_PIXEL_COUNT

    @staticmethod
    def is_cuda_graph_safe_by_default(task: nn.Module, callbacks: Iterable[object]) -> bool:
        """Return whether `task` is small and the step has no third-party code, whose control flow a replay skips."""
        components = (*task.modules(), *callbacks)
        is_builtin = all(type(item).__module__.startswith(("erasing_app.", "torch.nn.")) for item in components)
        is_small = sum(parameter.numel() for parameter in task.parameters()) <= MAX_PARAMETER_COUNT
        return is_builtin and is_small and not torch.is_anomaly_enabled()

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Return the step outputs for `batch`. The gradients are computed too, and kept for `assign_gradients`."""
        for static_tensor, tensor in zip(self._static_batch.tensors, batch.tensors, strict=True):
            static_tensor.copy_(tensor)
        self._graph.replay()
        return dict(zip(self._output_names, self._static_outputs.clone().unbind(), strict=True))

    def assign_gradients(self) -> None:
        """Set the `grad` of each parameter to its gradient from the latest call."""
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
