"""`deixis serve`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from deixis.checkpoints.catalogue import DEFAULT_CLOSED_SET, DEFAULT_OPEN_VOCABULARY
from deixis.cli import options
from deixis.cli.terminal import escape_text, stderr_console
from deixis.server import lifecycle
from deixis.server.limits import MEGABYTE, Limits

if TYPE_CHECKING:
    from deixis.predict.model import Model


def serve(
    model: options.ModelName = DEFAULT_CLOSED_SET,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            envvar="DEIXIS_TOKEN",
            help="The secret that clients must send.",
        ),
    ] = None,
    queue: Annotated[
        int, typer.Option(metavar="N", min=1, help="Requests that may wait for the model.")
    ] = Limits.queue,
    max_megabytes: Annotated[
        int, typer.Option(metavar="N", min=1, help="Of one request.")
    ] = Limits.body_bytes // MEGABYTE,
    max_pixels: Annotated[
        int, typer.Option(metavar="N", min=1, help="Of one image.")
    ] = Limits.pixels,
    max_labels: Annotated[
        int, typer.Option(metavar="N", min=1, help="Of one request.")
    ] = Limits.labels,
    masks: Annotated[
        bool, typer.Option("--masks", help="Give masks by default, and load the segmenter now.")
    ] = False,
    segmenter: options.Segmenter = None,
    label_studio: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Be an ML backend for the Label Studio at this URL."),
    ] = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    compile: options.Compile = False,
    architecture: options.Architecture = None,
    as_json: options.Json = False,
) -> None:
    """Serve one model as a web page and an HTTP API."""

    def load() -> "Model":
        from deixis.predict.loading import load_detector

        stderr_console.print(f"Loading {escape_text(model)}")
        return load_detector(str(model), device, precision, architecture, compile=compile)

    def on_ready(server: lifecycle.Server) -> None:
        if as_json:
            print(json.dumps({"url": server.url, "model": server.model.name}), flush=True)
        if label_studio:
            stderr_console.print(f"Backend URL for Label Studio: {server.url}/v1/label-studio")
        _print_server_url(server)

    limits = Limits(max_megabytes * MEGABYTE, pixels=max_pixels, labels=max_labels, queue=queue)
    lifecycle.serve(
        load,
        host,
        port,
        token,
        limits,
        on_ready,
        masks=masks,
        segmenter=segmenter,
        label_studio=label_studio,
    )


def _print_server_url(server: lifecycle.Server) -> None:
    model = server.model
    if model.classes:
        count = len(model.classes)
        stderr_console.print(
            f"It knows {count} classes. For any label, use -m {DEFAULT_OPEN_VOCABULARY}."
        )
    stderr_console.print(f"Serving on {server.url} (API docs at /docs). Ctrl-C stops it.")
