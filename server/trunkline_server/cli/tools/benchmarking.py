"""`trunkline bench`."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import uvloop

from trunkline_server.cli.tools import plots
from trunkline_server.cli.tools.inputs import InputSource
from trunkline_server.cli.tools.load import Call, Client, Reply, RequestFailed, percentile
from trunkline_server.cli.tools.terminal import CheckFailed, ToolError, duration, progress_bar, say, table, to_json

_RANKS = (50, 90, 95, 99, 100)
_VARIANTS = 8
_MIX_LENGTH = 1000
_BUSY_SHARE = 0.9
_MOST_REQUESTS = 5_000_000


@dataclass(frozen=True)
class Load:
    seconds: float
    warmup: float
    clients: int | None
    rate: float | None
    shares: dict[int, float]
    """By priority; 0 is the model's default."""
    timeout: float

    @classmethod
    def of(
        cls, seconds: float, warmup: float, clients: int | None, rate: float | None, mix: str, timeout: float
    ) -> "Load":
        if clients and rate:
            raise ToolError("choose --clients for a closed loop or --rate for an open one, not both")
        if rate and rate * (warmup + seconds) > _MOST_REQUESTS:
            raise ToolError(f"a test sends at most {_MOST_REQUESTS:,} requests; lower --rate or --seconds")
        if not seconds:
            raise ToolError("--seconds must be above 0")
        return cls(seconds, warmup, None if rate else clients or 1, rate, _shares(mix or "0"), timeout)

    async def send(self, client: Client, calls: Sequence[Call], seconds: float) -> list[Reply]:
        if self.rate:
            return await client.open_loop(calls, self.rate, seconds)
        return await client.closed_loop(calls, self.clients or 1, seconds)

    def __str__(self) -> str:
        kind = f"{self.rate:g} requests a second" if self.rate else f"{self.clients} client{'s' * (self.clients != 1)}"
        return f"{kind} for {self.seconds:g} s"


def _shares(mix: str) -> dict[int, float]:
    try:
        pairs = [part.replace(":", "=").partition("=")[::2] for part in mix.strip(", ").split(",")]
        shares = {int(priority): float(share.strip("% ") or 1) for priority, share in pairs}
        if len(shares) == len(pairs) and all(0 <= key < 2**63 and 0 < value < 1e12 for key, value in shares.items()):
            return {priority: shares[priority] / sum(shares.values()) for priority in sorted(shares)}
    except ValueError:
        pass
    raise ToolError(f"--mix takes different priorities with positive shares, such as 1=10,9=90, not {mix!r}")


@dataclass(frozen=True)
class Summary:
    sent: int
    answered: int
    refused: int
    failed: int
    per_second: float
    latency_seconds: dict[str, float | None]

    @classmethod
    def of(cls, replies: Sequence[Reply], seconds: float) -> "Summary":
        answered, refused = sum(reply.answered for reply in replies), sum(reply.refused for reply in replies)
        latencies = {"max" if rank == 100 else f"p{rank}": percentile(replies, rank) for rank in _RANKS}
        return cls(len(replies), answered, refused, len(replies) - answered - refused, answered / seconds, latencies)


def bench_server(
    url: str, headers: Sequence[str], model: str, source: InputSource, load: Load, plot: Path | None, as_json: bool
) -> None:
    plots.prepare(plot, source.paths)
    replies, began, busy = uvloop.run(_measure(Client(url, headers), model, source, load))
    span = max([load.seconds, *(reply.ended - began for reply in replies)])
    groups = {str(priority or "default"): [r for r in replies if r.priority == priority] for priority in load.shares}
    summaries = {label: Summary.of(group, span) for label, group in groups.items()}
    total, failures = Summary.of(replies, span), Counter(reply.failure for reply in replies if reply.failure)
    notes = [f"the load generator used {busy:.0%} of a core, so it may be the limit"] * (busy > _BUSY_SHARE)
    if plot:
        labelled = {f"priority {label}": group for label, group in groups.items()}
        plots.save(plots.latency_and_throughput(f"{model}: {load}", labelled, began, span), plot, source.paths)
    if as_json:
        print(to_json({"model": model, "load": load, "total": total, "by_priority": summaries, "notes": notes}))
    else:
        say(f"{model}: {load}", "bold")
        table(
            [
                "priority",
                ">sent",
                ">answered",
                ">refused",
                ">failed",
                ">a second",
                *(f">{p}" for p in total.latency_seconds),
            ],
            (
                (
                    label,
                    s.sent,
                    s.answered,
                    s.refused,
                    s.failed,
                    f"{s.per_second:.1f}",
                    *map(duration, s.latency_seconds.values()),
                )
                for label, s in (summaries | ({"all": total} if len(summaries) > 1 else {})).items()
            ),
        )
        for note in notes:
            say(f"Note: {note}", "yellow")
    if failures:
        raise CheckFailed(f"{total.failed} requests failed, most with: {failures.most_common(1)[0][0]}")


async def _measure(client: Client, model: str, source: InputSource, load: Load) -> tuple[list[Reply], float, float]:
    """The replies, when they began, and how much of a core sending them took."""
    async with client:
        calls = await _calls(client, model, source, load)
        with progress_bar(f"Sending to {model}", load.warmup + load.seconds) as bar:

            async def tick() -> None:
                while True:
                    await asyncio.sleep(0.5)
                    bar.advance(bar.task_ids[0], 0.5)

            ticking = asyncio.create_task(tick())
            await load.send(client, calls, load.warmup)
            began, used = time.perf_counter(), time.process_time()
            replies = await load.send(client, calls, load.seconds)
            ticking.cancel()
    return replies, began, (time.process_time() - used) / max(time.perf_counter() - began, load.seconds)


async def _calls(client: Client, model: str, source: InputSource, load: Load) -> list[Call]:
    """One round of the mix, shuffled. Nothing is sent in bulk until one request has been answered."""
    binary, ports = await client.takes_binary(), await client.inputs(model)
    if source.files:  # the metadata does not say which inputs are optional, so the server judges
        feeds = [source.feed([replace(port, type="optional") for port in ports] if len(ports) > 1 else ports)]
    else:
        feeds = [source.feed(ports, seed) for seed in range(_VARIANTS)]
    try:
        await client.infer(Call.of(model, feeds[0], binary=binary))
    except RequestFailed as error:
        advice = "; set the inputs' size with --batch, --length or --shape, or give real ones with --input"
        raise ToolError(f"{error}{advice * (error.status == 400 and not source.files)}") from None
    calls = []
    for priority, share in load.shares.items():
        variants = [
            Call.of(model, feed, binary=binary, priority=priority, timeout=math.ceil(load.timeout * 1e6))
            for feed in feeds
        ]
        calls += [variants[index % len(variants)] for index in range(math.ceil(share * _MIX_LENGTH))]
    random.Random(0).shuffle(calls)
    return calls
