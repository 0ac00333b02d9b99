"""The model tools' arguments and help."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

COMMANDS: list[Callable[..., None]] = []
LONGEST_TEST_SECONDS = 600

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="An .onnx file.")]
Source = Annotated[Path, Argument(metavar="IN", help="An .onnx file. It is never changed.")]
Target = Annotated[Path, Argument(metavar="OUT", help="The .onnx file to write.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Inputs = Annotated[
    list[str] | None,
    Option("--input", "-i", metavar="[NAME=]FILE", help="Inputs from .npy, .npz or .json. Default: generated."),
]
Batch = Annotated[int, Option(min=1, help="Rows of generated inputs.")]
Length = Annotated[int, Option(min=1, help="Tokens or steps of generated inputs.")]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="NAME=1x3x224x224", help="A generated input's shape.")]
Threads = Annotated[int, Option(min=0, help="Compute threads; 0 means one for each available core.")]
Providers = Annotated[list[str] | None, Option("--provider", metavar="NAME", help="An execution provider to prefer.")]
Plot = Annotated[Path | None, Option(help="Draw the results into a .png, .svg or .pdf file.")]
Headers = Annotated[list[str] | None, Option("--header", "-H", metavar="'NAME: VALUE'", help="Sent with each request.")]


def _finite(value: float | None) -> float | None:
    if value != value:
        raise typer.BadParameter("it must be a number")
    return value


def _seconds(help: str) -> Any:
    return Option(min=0, max=LONGEST_TEST_SECONDS, callback=_finite, help=help)


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Exits with 2 and one line for what the user can put right, and with 1 when a check fails."""

    @functools.wraps(function)
    def reporting_errors(**arguments: Any) -> None:
        from trunkline.errors import TrunklineError
        from trunkline_server.cli.tools.terminal import CheckFailed, ToolError, printable
        from trunkline_server.errors import ServerError

        try:
            function(**arguments)
        except (ToolError, TrunklineError, ServerError) as error:
            typer.echo(f"error: {printable(str(error))}", err=True)
            raise typer.Exit(1 if isinstance(error, CheckFailed) else 2) from None

    COMMANDS.append(reporting_errors)
    return reporting_errors


@_command
def inspect(
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="One or more .onnx files.")],
    as_json: AsJson = False,
) -> None:
    """Show what a model is, and how it will run.

    Its interface, what is fused and whether it batches; with several models, what they share.
    """
    from trunkline_server.cli.tools.inspection import inspect_models

    inspect_models(models, as_json)


@_command
def run(
    model: ModelFile,
    inputs: Inputs = None,
    outputs: Annotated[
        list[str] | None, Option("--output", metavar="NAME", help="An output or inner tensor. Default: all outputs.")
    ] = None,
    save: Annotated[Path | None, Option(help="Write the outputs to an .npz, .npy or .json file.")] = None,
    batch: Batch = 1,
    length: Length = 128,
    shapes: Shapes = None,
    threads: Threads = 0,
    providers: Providers = None,
    as_json: AsJson = False,
) -> None:
    """Run one inference."""
    from trunkline_server.cli.tools.inputs import InputSource, open_session
    from trunkline_server.cli.tools.running import run_once

    source = InputSource.of(inputs, batch, length, shapes)
    run_once(model, open_session(model, threads, providers), source, outputs, save, as_json)


@_command
def profile(
    model: ModelFile,
    inputs: Inputs = None,
    batch: Annotated[str, Option(metavar="N,...", help="Batch sizes to profile.")] = "1",
    length: Annotated[str, Option(metavar="N,...", help="Lengths to profile, with each batch size.")] = "128",
    shapes: Shapes = None,
    seconds: Annotated[float, _seconds("Time to spend on each size.")] = 2.0,
    top: Annotated[int, Option(min=1, help="Rows in each table.")] = 10,
    trace: Annotated[Path | None, Option(help="Write a Chrome trace of one run of each size.")] = None,
    plot: Plot = None,
    threads: Threads = 0,
    providers: Providers = None,
    as_json: AsJson = False,
) -> None:
    """Show where a model's time goes, by operator and by node."""
    from trunkline_server.cli.tools.inputs import InputSource, open_session, whole_numbers
    from trunkline_server.cli.tools.profiling import profile_model

    sizes = [(rows, steps) for rows in whole_numbers(batch, "--batch") for steps in whole_numbers(length, "--length")]
    sources = [InputSource.of(inputs, rows, steps, shapes) for rows, steps in sizes]
    profile_model(model, open_session(model, threads, providers), sources, seconds, top, trace, plot, as_json)


@_command
def optimize(
    source: Source,
    target: Target,
    inputs: Inputs = None,
    batch: Batch = 3,
    length: Length = 32,
    shapes: Shapes = None,
    tolerance: Annotated[float, Option(min=0, callback=_finite, help="Largest relative change of an output.")] = 1e-4,
    as_json: AsJson = False,
) -> None:
    """Write a model with attention, norms and GELU fused. ONNX Runtime loads it too."""
    from trunkline_server.cli.tools.inputs import InputSource
    from trunkline_server.cli.tools.rewriting import optimise_file

    optimise_file(source, target, InputSource.of(inputs, batch, length, shapes), tolerance, as_json)


@_command
def quantize(
    source: Source,
    target: Target,
    calibration: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]PATH", help="Quantise statically, from the samples in this file or folder of files."),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="NODE", help="Leave these nodes in floats; wildcards work.")
    ] = None,
    scale_per_tensor: Annotated[
        bool, Option("--scale-per-tensor", help="One dynamic scale for a tensor and not each row, as ONNX Runtime.")
    ] = False,
    reduce_range: Annotated[
        bool, Option("--reduce-range", help="7-bit weights, for ONNX Runtime on x86 without VNNI.")
    ] = False,
    inputs: Inputs = None,
    batch: Batch = 1,
    length: Length = 128,
    shapes: Shapes = None,
    seconds: Annotated[float, _seconds("Time to spend comparing speed.")] = 2.0,
    threads: Threads = 0,
    as_json: AsJson = False,
) -> None:
    """Write a model with int8 weights, and report what changed."""
    from trunkline.tools.quantise import Recipe
    from trunkline_server.cli.tools.inputs import InputSource
    from trunkline_server.cli.tools.rewriting import quantise_file

    recipe, trial = Recipe(exclude or (), reduce_range, scale_per_tensor), InputSource.of(inputs, batch, length, shapes)
    quantise_file(source, target, recipe, calibration or [], trial, seconds, threads, as_json)


@_command
def check(
    repository: Annotated[str, Argument(metavar="REPO", help="What `trunkline serve` would be given.")],
    against: Annotated[
        str | None, Option(metavar="URL", help="The HTTP address of the server in use today, to compare with.")
    ] = None,
    models: Annotated[list[str] | None, Option("--model", metavar="NAME", help="Check only these models.")] = None,
    requests: Annotated[
        Path | None, Option(metavar="FOLDER", help="Real inputs, as MODEL.json, .npz or .npy. Default: generated.")
    ] = None,
    tolerance: Annotated[float, Option(min=0, callback=_finite, help="Largest relative error of an output.")] = 1e-4,
    repeats: Annotated[int, Option(min=1, max=10_000, help="Timed requests for each model and server.")] = 10,
    batch: Batch = 1,
    length: Length = 32,
    headers: Headers = None,
    config: Annotated[Path | None, Option(envvar="TRUNKLINE_CONFIG", help="The TOML file of `serve`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a repository, alone or against another server."""
    from trunkline.tools.samples import Sizes
    from trunkline_server.cli.tools.checking import Trial, check_repository

    trial = Trial(Sizes(batch, length), requests, tolerance, repeats)
    check_repository(repository, config, models or [], against, headers or [], trial, as_json)


@_command
def bench(
    url: Annotated[str, Argument(metavar="URL", help="The HTTP address of a server that you run.")],
    model: Annotated[str, Argument(metavar="MODEL", help="The name of one of its models.")],
    seconds: Annotated[float, _seconds("How long to send.")] = 10.0,
    warmup: Annotated[float, _seconds("How long to send first, without measuring.")] = 1.0,
    clients: Annotated[
        int | None, Option(min=1, max=10_000, help="Closed loop: clients that each wait for their answer. Default: 1.")
    ] = None,
    rate: Annotated[
        float | None, Option(min=0.01, max=1e5, callback=_finite, help="Open loop: requests a second, come what may.")
    ] = None,
    mix: Annotated[str, Option(metavar="PRIORITY=SHARE,...", help="For example 1=10,9=90.")] = "",
    timeout: Annotated[float, _seconds("The requests' `timeout` parameter, in seconds; 0 leaves it out.")] = 0.0,
    inputs: Inputs = None,
    batch: Batch = 1,
    length: Length = 128,
    shapes: Shapes = None,
    headers: Headers = None,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Load-test a running server for a set time."""
    from trunkline_server.cli.tools.benchmarking import Load, bench_server
    from trunkline_server.cli.tools.inputs import InputSource

    load = Load.of(seconds, warmup, clients, rate, mix, timeout)
    bench_server(url, headers or [], model, InputSource.of(inputs, batch, length, shapes), load, plot, as_json)
