"""Copying the state aside, so that training can go on while it is written."""

import torch

from onward.checkpoint.format import Snapshot
from onward.checkpoint.tree import FROM_DEVICE


class Stager:
    """Its buffers are used again by each save: allocating them costs several times as much as filling them."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    def stage(self, snapshot: Snapshot) -> Snapshot:
        """The copy is good until the next call. One from a GPU is only queued, so the host does not wait."""
        live = snapshot.tensors
        self._buffers = {key: each for key, each in self._buffers.items() if key in live and _fits(each, live[key])}
        devices = set()
        for key, tensor in live.items():
            if (buffer := self._buffers.get(key)) is None:
                buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
                setattr(buffer, FROM_DEVICE, not tensor.is_cpu)
                self._buffers[key] = buffer
            if tensor.is_cuda:
                devices.add(tensor.device)
            buffer.copy_(tensor, non_blocking=tensor.is_cuda)
        copied = [torch.cuda.current_stream(device).record_event() for device in devices]
        return Snapshot(snapshot.documents, {key: self._buffers[key] for key in live}, snapshot.places, copied)


def _fits(buffer: torch.Tensor, tensor: torch.Tensor) -> bool:
    return buffer.shape == tensor.shape and buffer.dtype == tensor.dtype
