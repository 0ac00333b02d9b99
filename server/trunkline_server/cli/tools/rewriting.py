"""`trunkline optimize` and `trunkline quantize`. Each judges the file that it wrote before giving it its name."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import trunkline as rt
from trunkline.errors import InvalidArgument
from trunkline.tools.describe import file_bytes, model_files
from trunkline.tools.draft import Draft
from trunkline.tools.files import refuse_overwriting, staged
from trunkline.tools.measure import Difference, compare, median_seconds
from trunkline.tools.optimise import optimise
from trunkline.tools.quantise import Recipe, quantise_dynamically
from trunkline.tools.quantise_static import quantise_statically
from trunkline.tools.samples import Feed, required_inputs
from trunkline_server.cli.tools.inputs import SUFFIXES, InputSource, open_session, read_feed, split_name
from trunkline_server.cli.tools.terminal import (
    CheckFailed,
    ToolError,
    counts,
    duration,
    progress_bar,
    say,
    size,
    table,
    to_json,
    track,
)

_GENERATED_TRIALS = 4
_MOST_TRIALS = 32
_NO_INTEGER_FORM = dict.fromkeys(("GRU", "RNN", "ConvTranspose"), "ONNX has no int8 form of it")
_LEFT_IN_FLOATS = {
    False: {"Conv": "--calibration quantises them", **_NO_INTEGER_FORM},
    True: {"LSTM": "only dynamic quantisation covers it", **_NO_INTEGER_FORM},
}
"""By whether the quantisation is static."""


def optimise_file(source: Path, target: Path, trial: InputSource, tolerance: float, as_json: bool) -> None:
    original = open_session(source)
    read = [*model_files(source), *trial.paths]
    with staged(target, read) as file:
        feeds = _feeds_of_several_sizes(original, trial)
        with progress_bar("Optimising"):
            draft = Draft(source)
            nodes_before, fused = len(draft.nodes), optimise(draft, feeds)
            draft.save(file)
        errors = compare(open_session(file), original, feeds)
        for name, error in errors.items():
            if error.relative > tolerance:
                change = f"output {name!r} changed by {error.relative:.2g}, past the --tolerance of {tolerance:g}"
                rounds = any(node.op_type.endswith("QuantizeLinear") for node in draft.nodes)
                advice = ". Quantisation magnifies small changes: optimise first, and quantise the result" * rounds
                raise CheckFailed(f"{change}; nothing was written{advice}")
    figures = {"file_bytes": [file_bytes(source), file_bytes(target)], "nodes": [nodes_before, len(draft.nodes)]}
    _report(target, "fused", fused, figures, errors, "the given" if trial.files else "generated", draft.notes, as_json)


def _feeds_of_several_sizes(session: rt.InferenceSession, trial: InputSource) -> list[Feed]:
    """With padding, and of a second size, since a rewrite could hold for one and not for another."""
    first = replace(trial, sizes=replace(trial.sizes, ragged=True)).feed_for(session)
    with trial.blamed():
        session.run(None, first)
    if trial.files:
        return [first]
    second = replace(trial, sizes=replace(trial.sizes, batch=1, length=trial.sizes.length // 2 + 1))
    try:
        session.run(None, feed := second.feed_for(session, seed=1))
    except InvalidArgument:  # the model takes only some sizes
        return [first]
    return [first, feed]


def quantise_file(
    source: Path,
    target: Path,
    recipe: Recipe,
    calibration: Sequence[str],
    trial: InputSource,
    seconds: float,
    threads: int,
    as_json: bool,
) -> None:
    if calibration and recipe.scale_per_tensor:
        raise ToolError("--scale-per-tensor is for dynamic quantisation; static scales are always per tensor")
    original, sample_files = open_session(source, threads), _sample_files(calibration)
    read = [*model_files(source), *trial.paths, *(split_name(text)[1] for files in sample_files for text in files)]
    refuse_overwriting(target, read)
    samples = [row for files in sample_files for row in _requests(original, files)]
    feeds, origin = _trial_feeds(original, trial, samples)
    with trial.blamed() if origin == "generated" else progress_bar("Trying the inputs"):
        original.run(None, feeds[0])
    draft = Draft(source)
    if samples:
        done = quantise_statically(draft, recipe, samples, track)
    else:
        with progress_bar("Quantising"):
            done = quantise_dynamically(draft, recipe)
    left = Counter(node.op_type for node in draft.nodes) - done
    advice = [
        f"{counts({op: left[op]})} left in floats: {why}"
        for op, why in _LEFT_IN_FLOATS[bool(samples)].items()
        if left[op]
    ]
    if not done:
        raise ToolError("; ".join(["the model has no float32 weights of a kind that this quantises", *advice]))
    with staged(target, read) as file:
        draft.save(file)
        sessions = original, open_session(file, threads)
        with progress_bar("Comparing"):
            errors = compare(sessions[1], original, feeds)
            times = median_seconds([partial(session.run, None, feeds[0]) for session in sessions], seconds)
    figures: dict[str, Sequence[Any]] = {"file_bytes": [file_bytes(source), file_bytes(target)], "seconds": times}
    figures["batches"] = [session.batching().rows_independent for session in sessions]
    _report(target, "quantised", done, figures, errors, origin, draft.notes + advice, as_json)


def _sample_files(calibration: Sequence[str]) -> list[list[str]]:
    """The files of each feed."""
    if len(calibration) == 1 and (folder := Path(calibration[0])).is_dir():
        files = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in SUFFIXES and path.name[0] != "."]
        if not files:
            raise ToolError(f"{folder} holds no {', '.join(SUFFIXES)} file")
        return [[str(path)] for path in files]
    return [list(calibration)] if calibration else []


def _requests(session: rt.InferenceSession, files: Sequence[str]) -> Iterator[Feed]:
    """Samples stacked along the first axis, cut to the model's batch size. One sample may lack that axis."""
    ports = required_inputs(session)
    feed = read_feed(files, ports)
    if all(port.dims and feed[port.name].ndim == len(port.dims) - 1 for port in ports):
        feed = {name: array[None] for name, array in feed.items()}
    lengths = {len(array) if array.ndim else None for array in feed.values()}
    if 0 in lengths:
        raise ToolError(f"{', '.join(files)} holds no sample")
    if len(lengths) > 1 or (count := lengths.pop()) is None:
        yield feed
        return
    step = first if isinstance(first := (ports[0].dims or [None])[0], int) and first else 1
    for start in range(0, max(count - step, 0) + 1, step):
        yield {name: array[start : start + step] for name, array in feed.items()}


def _trial_feeds(session: rt.InferenceSession, trial: InputSource, samples: list[Feed]) -> tuple[list[Feed], str]:
    if trial.files:
        return [trial.feed_for(session)], "the given"
    if samples:
        return samples[:_MOST_TRIALS], "calibration"
    return [trial.feed_for(session, seed) for seed in range(_GENERATED_TRIALS)], "generated"


_FIGURES: Mapping[str, tuple[str, Any]] = {
    "file_bytes": ("size", size),
    "nodes": ("nodes", str),
    "seconds": ("time of a run", duration),
    "batches": ("batches", {True: "yes", False: "no"}.get),
}


def _report(
    target: Path,
    verb: str,
    done: Mapping[str, int],
    figures: Mapping[str, Sequence[Any]],
    errors: Mapping[str, Difference],
    origin: str,
    notes: Sequence[str],
    as_json: bool,
) -> None:
    if as_json:
        paired = {name: dict(zip(("before", "after"), pair)) for name, pair in figures.items()}
        print(to_json({"file": str(target), verb: done, **paired, "errors": errors, "notes": notes}))
        return
    say(f"Wrote {target}", "bold")
    say(f"{verb.capitalize()}: {counts(done)}")
    table(["", ">before", ">after"], ((_FIGURES[n][0], *map(_FIGURES[n][1], pair)) for n, pair in figures.items()))
    table(
        [f"error on {origin} inputs", ">largest", ">relative", ">relative RMS", ">same top class"],
        (
            (
                name,
                f"{e.largest:.2g}",
                f"{e.relative:.2g}",
                f"{e.rms:.2g}",
                None if e.same_top is None else f"{e.same_top:.0%}",
            )
            for name, e in errors.items()
        ),
    )
    for note in notes:
        say(f"Note: {note}", "yellow")
