"""`fusewright serve`."""

from typing import Annotated

import typer

from fusewright.cli.messages import inert
from fusewright.cli.terminal import Kind, Quantize, Threads, Trust, logged_step, step


def serve(
    source: Annotated[
        str, typer.Argument(metavar="ARCHIVE_OR_NAME", help="An archive, a folder, or a name on the Hugging Face hub.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on. Any other needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="FUSEWRIGHT_API_KEY", help="What clients must send.", show_default=False),
    ] = None,
    quantize: Quantize = None,
    task: Kind = None,
    threads: Threads = None,
    max_requests: Annotated[int, typer.Option(min=1, help="How many may wait or run. More get a 429.")] = 256,
    trust: Trust = False,
) -> None:
    """Serve a model over HTTP, in OpenAI's protocol. SIGTERM or Ctrl-C lets the requests in hand finish."""
    with step("Starting", spins=False):
        # Other commands must work without the extra.
        from fusewright.server import access, app, listening

        with listening.listener_at(access.address_to_bind(host, api_key), port) as listener:
            application = app.create_app(
                source,
                task,
                quantize=quantize,
                threads=threads,
                trust=trust,
                api_key=api_key,
                max_requests=max_requests,
                progress=logged_step,
            )
            served = application.state.served
            routes = ", ".join(app.routes_of(served.task.kind))
            greeting = inert(f"Serving {served.model} at {listening.url_of(listener)} ({routes})")
            listening.run(application, listener, lambda: typer.echo(greeting))
            served.task.close()
