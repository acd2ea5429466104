"""Gradient all-reduce between learners, through torch.distributed."""

import os
import socket
from collections.abc import Sequence

import psutil
import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ray_dialog.errors import UserError

Address = tuple[str, int]


class PeerLostError(Exception):
    """A collective operation failed, usually because another learner disconnected."""


class LearnerGroup:
    """One learner's membership of the process group. Before `join_group`, it is rank 0 of 1."""

    rank, size = 0, 1
    _store: TCPStore | None = None

    def open_rendezvous(self, host: str) -> Address:
        """Start the group's store, bound to `host` only; torch would bind to all interfaces."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join_group(self, rank: int, size: int, host: str, rendezvous: Address, device: str) -> None:
        """Connect through the network interface of `host`, which is the one that Ray uses."""
        interfaces = psutil.net_if_addrs()
        for interface, addresses in interfaces.items():
            if any(address.address == host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        backend = "nccl" if device == "cuda" else "gloo"
        gloo_names = os.environ.get("GLOO_SOCKET_IFNAME")
        if backend == "gloo" and gloo_names and set(gloo_names.split(",")) - interfaces.keys():
            raise UserError(
                f"GLOO_SOCKET_IFNAME={gloo_names} names a missing network interface: the node "
                f"{host} has {', '.join(interfaces)}. Unset it to use the one that Ray uses."
            )
        try:
            store = self._store or TCPStore(*rendezvous)
            distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
        except RuntimeError as error:
            raise PeerLostError(str(error)) from None
        self.rank, self.size = rank, size

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Sum the gradients of `parameters` in one all-reduce. A missing gradient counts as 0."""
        if self.size == 1:
            return
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)
        flattened = torch.cat([gradient.flatten() for gradient in gradients])
        try:
            distributed.all_reduce(flattened)
        except RuntimeError as error:
            raise PeerLostError(str(error)) from None
        chunks = flattened.split([parameter.numel() for parameter in parameters])
        for parameter, chunk in zip(parameters, chunks, strict=True):
            parameter.grad = chunk.view_as(parameter)
