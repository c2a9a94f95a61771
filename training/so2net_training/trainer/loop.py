"""The training loop, for every task."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from so2net.progress import track_progress
from so2net_training.layers.fields import FieldConvolution
from so2net_training.recipe import Schedule
from so2net_training.trainer.checkpoint import Checkpoint
from so2net_training.trainer.muon import Muon


def optimize_network(
    network: nn.Module,
    compute_loss: Callable[[Tensor], Tensor],
    sample_count: int,
    schedule: Schedule,
    title: str,
    checkpoint: Checkpoint | None = None,
) -> None:
    """`compute_loss` takes a batch of indices below `sample_count`."""
    step_count = checkpoint.completed_steps.get(title, 0) if checkpoint else 0
    if step_count == schedule.steps:
        network.eval()
        return
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    device = parameters[0].device
    optimizers, scale_learning_rates = _create_optimizers(network, parameters, schedule)

    def run_step(indices: Tensor) -> Tensor:
        network.zero_grad()
        loss = compute_loss(indices)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    network.train()
    batches = _generate_batches(sample_count, schedule.batch, device)
    epoch_steps = math.ceil(sample_count / schedule.batch)
    train_step = _capture_cuda_graph(run_step, next(batches)) if device.type == "cuda" else run_step
    if checkpoint and step_count:
        train_step(next(batches))  # A step at learning rate 0 allocates the optimizer state, and changes no weight.
        checkpoint.restore_optimizers(optimizers)
        torch.manual_seed(torch.initial_seed() + step_count)  # Otherwise the same batches would repeat.
    try:
        with track_progress(title, schedule.steps, step_count) as report_progress:
            while step_count < schedule.steps:
                # A short warm-up, then a linear decay.
                scale_learning_rates(min(20 * (step_count + 1), schedule.steps - step_count) / schedule.steps)
                loss = train_step(next(batches))
                step_count += 1
                if step_count % 20 == 0 or step_count == schedule.steps:  # Reading the loss synchronizes with the GPU.
                    report_progress(step_count, f"loss {loss.item():.4f}")
                if checkpoint and step_count % epoch_steps == 0:
                    checkpoint.save(title, step_count, optimizers, force=False)
    finally:  # On Ctrl-C too.
        if checkpoint and step_count:
            checkpoint.save(title, step_count, optimizers, force=True)
    network.eval()


def _create_optimizers(
    network: nn.Module, parameters: list[nn.Parameter], schedule: Schedule
) -> tuple[list[torch.optim.Optimizer], Callable[[float], None]]:
    """The optimizers, and a function that scales their configured learning rates. The rates start at 0."""
    convolutions = (module for module in network.modules() if isinstance(module, FieldConvolution))
    matrices = [convolution.weight for convolution in convolutions if schedule.muon_rate]
    others = [parameter for parameter in parameters if not any(parameter is matrix for matrix in matrices)]
    adam_rate, muon_rate = (torch.zeros((), device=others[0].device) for _ in range(2))
    adam = torch.optim.AdamW(
        others, adam_rate, (0.9, 0.99), weight_decay=schedule.weight_decay, fused=True, capturable=adam_rate.is_cuda
    )

    def scale_learning_rates(scale: float) -> None:
        adam_rate.fill_(scale * schedule.learning_rate)
        muon_rate.fill_(scale * schedule.muon_rate)

    return [adam, Muon(matrices, muon_rate)] if matrices else [adam], scale_learning_rates


def _capture_cuda_graph(run_step: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """Capture `run_step` as a CUDA graph. Its kernels are so small that launch overhead dominates."""
    indices, graph, stream = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # Warm up at learning rate 0, as lazy initialization cannot be captured.
            run_step(indices)
    with torch.cuda.graph(graph, stream=stream):
        loss = run_step(indices)

    def replay_graph(batch: Tensor) -> Tensor:
        indices.copy_(batch)
        graph.replay()
        return loss

    return replay_graph


def _generate_batches(sample_count: int, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Yields full batches only. A data set smaller than `batch_size` is repeated, with different augmentations."""
    total = sample_count * math.ceil(batch_size / sample_count)
    while True:
        yield from (torch.randperm(total, device=device)[: total - total % batch_size] % sample_count).split(batch_size)
