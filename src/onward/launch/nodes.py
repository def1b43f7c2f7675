"""Where this machine's ranks stand among all, from torchrun's flags."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from onward.errors import ConfigError, OnwardError, one_line

_DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Flags:
    nproc: str = "1"
    nnodes: str = "1"
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str = "none"
    rdzv_conf: str = ""
    local_addr: str | None = None

    def local_ranks(self) -> int:
        if self.nproc in ("gpu", "auto"):
            import torch

            if count := torch.cuda.device_count() or (self.nproc == "auto"):
                return int(count)
        if not re.fullmatch(r"[1-9][0-9]{0,3}", self.nproc):
            raise ConfigError(f"--nproc {self.nproc} gives no ranks; give a number, or gpu on a machine with GPUs")
        return int(self.nproc)

    def node_range(self) -> tuple[int, int]:
        match = re.fullmatch(r"([1-9][0-9]{0,5})(?::([1-9][0-9]{0,5}))?", self.nnodes)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ConfigError(f"--nnodes {self.nnodes} is no number of nodes; give N, or LEAST:MOST")
        return int(match[1]), int(match[2] or match[1])


@dataclass
class Node:
    first_rank: int
    local_ranks: int
    world_size: int
    environment: dict[str, str] = field(default_factory=dict)  # How ranks find each other; empty on one machine.
    rendezvous: Any = None  # It may host the store, so it must live as long as the ranks.


def find_node(flags: Flags) -> Node:
    ranks, (least, most) = flags.local_ranks(), flags.node_range()
    if most == 1:
        return Node(0, ranks, ranks)
    if flags.rdzv_backend not in (None, "static"):
        return _meet(flags, ranks, least, most)
    host, _, port = (flags.rdzv_endpoint or "").partition(":")
    host = host or flags.master_addr or ""
    if least != most or not host or flags.node_rank is None or not 0 <= flags.node_rank < most:
        raise ConfigError(
            f"--nnodes {flags.nnodes} needs --master-addr and a --node-rank from 0 to {most - 1}, "
            "or --rdzv-backend c10d with --rdzv-endpoint HOST:PORT"
        )
    environment = {"MASTER_ADDR": host, "MASTER_PORT": port or str(flags.master_port or _DEFAULT_PORT)}
    return Node(flags.node_rank * ranks, ranks, most * ranks, environment)


def _meet(flags: Flags, ranks: int, least: int, most: int) -> Node:
    """Through the rendezvous of torch's elastic launcher."""
    from torch.distributed.elastic.rendezvous import RendezvousParameters
    from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

    if not flags.rdzv_endpoint:
        raise ConfigError(f"--rdzv-backend {flags.rdzv_backend} needs a place to meet; give --rdzv-endpoint HOST:PORT")
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # Rank 0 then hosts the ranks' store.
    options = dict(each.partition("=")[::2] for each in flags.rdzv_conf.split(",") if each)
    try:
        handler = get_rendezvous_handler(
            RendezvousParameters(
                flags.rdzv_backend or "", flags.rdzv_endpoint, flags.rdzv_id, least, most, flags.local_addr, **options
            )
        )
        met = handler.next_rendezvous()
        met.store.set(f"ranks/{met.rank}", str(ranks))
        counts = [int(met.store.get(f"ranks/{node}")) for node in range(met.world_size)]
    except Exception as error:
        raise OnwardError(f"the nodes did not meet at {flags.rdzv_endpoint}: {one_line(error)}") from None
    place: Any = met.bootstrap_store_info
    environment = {"MASTER_ADDR": place.master_addr, "MASTER_PORT": str(place.master_port)}
    return Node(sum(counts[: met.rank]), ranks, sum(counts), environment, handler)
