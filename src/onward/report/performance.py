"""How fast the kept iterations were, and what the run's saves and spans cost."""

from collections import Counter
from typing import Any

from onward.report.account import Account
from onward.report.timeline import Life
from onward.telemetry.names import LIBRARY_IMPORT, Name
from onward.telemetry.rates import Window, percentile

SAVES = (Name.CHECKPOINT_SAVE_SYNC, Name.CHECKPOINT_SAVE_ASYNC)

_IN_THE_LEDGER = {Name.APPLICATION, Name.TRAINING_LOOP, Name.TRAINING_SINGLE_ITERATION, *SAVES, Name.CHECKPOINT_LOAD}
_MOST_SPANS = 100


def performance(accounts: list[Account]) -> dict[str, Any]:
    """Only what is known has a key."""
    facts: dict[str, Any] = {}
    for account in accounts:
        facts |= account.life.facts
    found: dict[str, Any] = {key: value for key, value in facts.items() if value}
    if times := sorted(time for account in accounts for time in account.kept):
        samples = [len(account.kept) * _batch(account.life) for account in accounts]
        elapsed = [account.ledger["productive"] + account.ledger["data_wait"] for account in accounts]
        window = Window(len(times), sum(samples), sum(elapsed), percentile(times, 0.5), percentile(times, 0.99))
        sizes = [account.life.facts.get("world_size", 1) for account in accounts]
        devices = sum(size * time for size, time in zip(sizes, elapsed, strict=True)) / (sum(elapsed) or 1)
        found |= window.rates({**facts, "world_size": devices})
        spread = {"avg": sum(times) / len(times), "min": times[0], "max": times[-1]}
        found |= {f"iteration_time_{name}_sec": time / 1e9 for name, time in spread.items()}
        for key, each in (
            ("samples", 1),
            ("tokens", facts.get("seq_length")),
            ("flops", facts.get("flops_per_sample")),
        ):
            if each and window.samples:
                found[key] = round(window.samples * each)
    for account in accounts:
        for key, peak in account.life.journal.last("memory").get("peaks", {}).items():
            found[key] = max(peak, found.get(key, 0))
    return found | _saves(accounts)


def _batch(life: Life) -> float:
    """The mean, since batches may differ in size."""
    records = life.journal.records
    windows = [Window(*record["window"]) for record in records["metrics"] or records["pace"] if record["window"]]
    if iterations := sum(window.iterations for window in windows):
        return float(sum(window.samples for window in windows) / iterations)
    return float(life.facts.get("global_batch_size", 0))


def _saves(accounts: list[Account]) -> dict[str, Any]:
    tallies = [account.spans[name] for account in accounts for name in SAVES if name in account.spans]
    found: dict[str, Any] = {}
    if count := sum(tally.count for tally in tallies):
        found["saves"] = count
        found["save_time_avg_sec"] = sum(tally.total for tally in tallies) / count / 1e9
        found["save_time_min_sec"] = min(tally.least for tally in tallies) / 1e9
        found["save_time_max_sec"] = max(tally.most for tally in tallies) / 1e9
    for account in accounts:
        for record in account.life.journal.records["saved"]:
            if record["size_bytes"] is not None:
                found["checkpoint_size_bytes"] = record["size_bytes"]
    return found


def span_totals(accounts: list[Account]) -> list[dict[str, Any]]:
    """The longest first. Spans lie within each other, so these do not add up to anything."""
    totals, counts = Counter[str](), Counter[str]()
    for account in accounts:
        for name, tally in account.spans.items():
            totals[name] += tally.total
            counts[name] += tally.count
    if LIBRARY_IMPORT in totals:  # It comes in several pieces.
        counts[LIBRARY_IMPORT] = sum(LIBRARY_IMPORT in account.spans for account in accounts)
    longest = sorted(totals.keys() - _IN_THE_LEDGER, key=lambda name: (-totals[name], counts[name], name))
    return [{"name": name, "count": counts[name], "total_sec": totals[name] / 1e9} for name in longest[:_MOST_SPANS]]
