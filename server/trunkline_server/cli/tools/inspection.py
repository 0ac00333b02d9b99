"""`trunkline inspect`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import trunkline as rt
from trunkline.errors import TrunklineError
from trunkline.tools.describe import Description, describe, resident_bytes, sharing
from trunkline.tools.samples import Sizes, sample_for
from trunkline_server.cli.tools.inputs import open_session
from trunkline_server.cli.tools.terminal import counts, say, shape, size, table, to_json

_WORTH_SHOWING_BYTES = 1024


def inspect_models(paths: Sequence[Path], as_json: bool) -> None:
    sessions = {str(path): _planned(open_session(path)) for path in paths}
    descriptions = [describe(Path(path), session) for path, session in sessions.items()]
    pairs = sharing(sessions) if len(sessions) > 1 else []
    together = resident_bytes(list(sessions.values()))
    if as_json:
        print(to_json({"models": descriptions, "shared": pairs, "weight_bytes": together}))
        return
    for description in descriptions:
        _show(description)
        say()
    if pairs:
        apart = sum(description.weight_bytes for description in descriptions)
        say(f"Together their weights take {size(together)}, and apart {size(apart)}.", "bold")
        table(
            ["model", "and model", ">shared weights", ">products computed once"],
            (
                (
                    *pair.files,
                    size(pair.weight_bytes),
                    f"{pair.products} of {' and '.join(map(str, pair.products_of_each))}",
                )
                for pair in pairs
                if pair.weight_bytes >= _WORTH_SHOWING_BYTES or pair.products
            ),
        )


def _planned(session: rt.InferenceSession) -> rt.InferenceSession:
    """A model that does not declare enough is only compiled, in whole or in part, when it first runs."""
    if not session.plans() or any(plan.rest for plan in session.plans()):
        with contextlib.suppress(TrunklineError):  # the report then covers what is compiled
            session.run(None, sample_for(session, Sizes(length=16)))
    return session


def _show(model: Description) -> None:
    say(model.file, "bold")
    opsets = ", ".join(f"{domain} {version}" for domain, version in model.opsets.items())
    say(f"{size(model.file_bytes)} on disk, {size(model.weight_bytes)} of weights in memory; {opsets}")
    say(f"Written by {model.producer or 'an unnamed producer'}")
    ports = [("input", arg) for arg in model.inputs] + [("output", arg) for arg in model.outputs]
    table(["", "name", "type", "shape"], ((role, arg.name, arg.type, shape(arg.shape)) for role, arg in ports))
    table([">count", "fused and compiled"], ((count, label) for label, count in model.kernels.items()))
    say()
    say(f"Operators in the file: {counts(model.operators)}")
    say(f"Recognised: {counts(model.recognised)}")
    say(f"Run by NumPy: {counts(model.not_compiled)}")
    for reason in model.near_misses:
        say(f"Near miss: {reason}", "yellow")
    say(f"Batching: {batching_verdict(model.why_not_batched, model.pads, model.packs)}")


def batching_verdict(why_not: str, pads: bool, packs: bool) -> str:
    if why_not:
        return f"no: {why_not}"
    return "yes, of any lengths, without computing padding" if packs else "yes, of any lengths" if pads else "yes"
