"""`trunkline profile`."""

import json
from collections.abc import Sequence
from pathlib import Path

import trunkline as rt
from trunkline.providers.run import Timing
from trunkline.session.profiling import Trace
from trunkline.tools.describe import model_files
from trunkline.tools.files import refuse_overwriting, staged
from trunkline.tools.profile import Cost, Profile, profile
from trunkline_server.cli.tools import plots
from trunkline_server.cli.tools.inputs import InputSource
from trunkline_server.cli.tools.terminal import duration, say, table, to_json, track


def profile_model(
    path: Path,
    session: rt.InferenceSession,
    sources: Sequence[InputSource],
    seconds: float,
    top: int,
    trace_file: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    read = [*model_files(path), *sources[0].paths]
    plots.prepare(plot, read)
    if trace_file:
        refuse_overwriting(trace_file, read)
    profiles: dict[str, Profile] = {}
    runs: dict[str, list[Timing]] = {}
    for source in track(sources, "Profiling"):
        feed = source.feed_for(session)
        label = ", ".join(dict.fromkeys("x".join(map(str, getattr(array, "shape", ""))) for array in feed.values()))
        if label not in profiles:  # a model without a length has the same inputs for each
            with source.blamed():
                profiles[label], runs[label] = profile(session, feed, seconds)
    if trace_file:
        with staged(trace_file, read) as file:
            file.write_text(json.dumps(Trace.of_runs(runs)))
    if plot:
        plots.save(plots.time_by_operator(path.name, profiles), plot, read)
    if as_json:
        print(to_json({"file": str(path), "profiles": list(profiles.values())}))
        return
    for label, each in profiles.items():
        speed = f", {each.gflops:.1f} GFLOP/s" if each.gflops else ""
        say(f"Inputs of {label}: {duration(each.seconds)} a run{speed}", "bold")
        numbers = [">calls", ">time", ">share", ">GFLOP/s"]
        table(["operator", *numbers], ((cost.name, *_numbers(cost)) for cost in each.by_operator[:top]))
        table(["node", "fused from", *numbers], ((c.name, c.operators, *_numbers(c)) for c in each.by_node[:top]))
        say()


def _numbers(cost: Cost) -> tuple[object, ...]:
    return cost.calls, duration(cost.seconds), f"{cost.share:.1%}", cost.gflops and f"{cost.gflops:.1f}"
