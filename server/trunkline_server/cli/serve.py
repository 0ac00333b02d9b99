"""`trunkline serve`: from the command line to settings."""

import inspect
import logging
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from trunkline_server.cli.options import SettingsError, flag_parameters, read_settings
from trunkline_server.cli.triton_flags import translate

_NOTES = "trunkline.triton_notes"


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            args, ctx.meta[_NOTES] = translate(args)
        except SettingsError as error:
            _refuse(error)
        return super().parse_args(ctx, args)


def serve(
    context: typer.Context,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="An .onnx file, a folder of models, or an s3://, gs:// or hf:// address."),
    ] = None,
    config: Annotated[Path | None, typer.Option(envvar="TRUNKLINE_CONFIG", help="A TOML file of settings.")] = None,
    **flags: Any,
) -> None:
    """Serve models over HTTP and gRPC.

    Each option is also a variable (--http-port is TRUNKLINE_HTTP_PORT) and a key of the --config file (http_port).
    """
    flags["model_repository"] = [*(paths or ()), *(flags["model_repository"] or ())]
    try:
        settings = read_settings(flags, config)
    except SettingsError as error:
        _refuse(error)
    if not settings.model_repository:
        _refuse("say which models to serve: trunkline serve PATH")
    if not (settings.allow_http or settings.allow_grpc):
        _refuse("HTTP and gRPC are both turned off")

    from trunkline_server.cli import process

    process.configure_logs(settings)
    for note in context.meta[_NOTES]:
        logging.getLogger("trunkline").warning("%s", note)
    if settings.workers > 1:
        from trunkline_server.cli.supervisor import Supervisor

        process.run(Supervisor(settings).run)
    from trunkline_server.cli.server import Server

    process.run(Server(settings).run)


def _refuse(problem: object) -> NoReturn:
    typer.echo(f"error: {problem}", err=True)
    raise typer.Exit(2)


_declared = inspect.signature(serve)
serve.__signature__ = _declared.replace(  # type: ignore[attr-defined]
    parameters=[*list(_declared.parameters.values())[:-1], *flag_parameters()]
)
serve.__annotations__ = {name: each.annotation for name, each in inspect.signature(serve).parameters.items()}
