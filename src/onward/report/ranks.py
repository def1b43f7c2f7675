"""Each rank's sums over all attempts, and which rank holds the others up."""

import itertools
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from onward.report.account import Account
from onward.report.ledger import ENTRIES
from onward.report.timeline import Timeline
from onward.telemetry.names import Name

# Ranks wait for each other in every iteration, so that whole iterations often take all of them
# equally long. What a rank does on its own tells more, and is looked at first.
_COSTS = ("waiting for data", "in its forward pass", "in all")
_LEAST_SHARE = 0.15  # Of an iteration.
_LEAST_NS = 0.5e9


@dataclass
class RankSums:
    rank: int
    host: str | None = None
    iterations: int = 0  # Kept ones.
    ledger: Counter[str] = field(default_factory=Counter)
    costs: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_COSTS, 0.0))

    def add(self, account: Account) -> None:
        ledger, kept = account.ledger, len(account.kept)
        self.host = account.life.host or self.host
        self.iterations += kept
        self.ledger.update(ledger)
        wait = ledger["data_wait"] - account.first_wait
        forward = account.time_in(Name.MODEL_FORWARD) * kept / (len(account.life.kept_flags) or 1)
        for name, cost in zip(_COSTS, (wait, forward, ledger["productive"] + wait), strict=True):
            self.costs[name] += cost

    @property
    def paused(self) -> int:
        return sum(self.ledger[entry] for entry in ("validation", "checkpoint_save", "other"))

    def to_json(self) -> dict[str, Any]:
        seconds = {entry: self.ledger[entry] / 1e9 for entry in ENTRIES if entry != "downtime"}
        return {"rank": self.rank, "host": self.host, "iterations": self.iterations, "time_sec": seconds}


def rank_sums(timeline: Timeline, accounts: list[Account]) -> list[RankSums]:
    sums: dict[int, RankSums] = {}
    others = ((rank, Account.of(life)) for rank, life in timeline.other_ranks())
    for rank, account in itertools.chain(((timeline.rank, account) for account in accounts), others):
        sums.setdefault(rank, RankSums(rank)).add(account)
    return [sums[rank] for rank in sorted(sums)]


def straggler(ranks: list[RankSums]) -> tuple[RankSums, str, float] | None:
    """The rank, where it loses time, and how many nanoseconds an iteration."""
    ranks = [each for each in ranks if each.iterations]
    if len(ranks) < 2:
        return None
    iteration = statistics.median_low(each.costs["in all"] / each.iterations for each in ranks)
    longest_pause = max(each.paused for each in ranks)
    for cost in _COSTS:
        means = [each.costs[cost] / each.iterations for each in ranks]
        # Where one rank validates or saves alone, the others wait for it outside any span.
        excused = [
            mean - (longest_pause - each.paused) / each.iterations for mean, each in zip(means, ranks, strict=True)
        ]
        excess, worst = max(excused) - statistics.median_low(means), ranks[excused.index(max(excused))]
        if excess >= _LEAST_SHARE * iteration and excess * worst.iterations >= _LEAST_NS:
            return worst, cost, excess
    return None
