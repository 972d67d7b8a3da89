"""Device selection and `torch.distributed` communication, for a single process or under `torchrun`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

# The other processes block while one builds the crop cache of a large dataset.
_COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank. The defaults describe single-process training."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    node_rank: int = 0
    is_local_main: bool = True  # local rank 0 on its node

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard_batch[T](self, batch: T) -> T:
        """Return this rank's shard of a batch that is identical on every rank."""
        return batch[self.rank :: self.world_size]  # type: ignore[index]

    def wrap_network(self, network: nn.Module) -> Callable[..., Any]:
        """Wrap `network` so that its gradients are averaged over all ranks."""
        return nn.parallel.DistributedDataParallel(network) if self.world_size > 1 else network

    def compute_on_main[T](self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 and broadcast the result, so that all ranks have the same value."""
        payload: list[Any] = [compute() if self.is_main else None]
        if self.world_size > 1:
            distributed.broadcast_object_list(payload)
        return payload[0]

    def wait_at_barrier(self) -> None:
        if self.world_size > 1:
            distributed.barrier()

    def create_tensor(self, array: Any) -> Tensor:
        """Convert a numpy array to a tensor on this process's device."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)


SINGLE_CPU_PROCESS = ProcessGroup(torch.device("cpu"))


@contextmanager
def open_process_group() -> Iterator[ProcessGroup]:
    """Select the device and, under `torchrun`, join the process group."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
        # Thresholds come from scores computed here, so they need the precision that the device uses.
        torch.backends.cudnn.allow_tf32 = False
    if not distributed.is_torchelastic_launched():
        yield ProcessGroup(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    try:
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        yield ProcessGroup(device, rank, world_size, int(os.environ["GROUP_RANK"]), local_rank == 0)
    finally:
        distributed.destroy_process_group()
