"""What every command shares: `--quiet`, `-` for standard input, and argument checks."""

from collections import Counter
from functools import cache
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from deixis.cli.standard_input import STANDARD_INPUT, redirect_standard_input
from deixis.cli.terminal import suppress_messages


@cache
def _create_shared_options() -> list[Any]:
    """Built from a signature, because the constructor of Typer's options varies by version."""
    app = typer.Typer(add_completion=False)
    option = typer.Option("--quiet", "-q", help="Print only results, warnings and errors.")

    @app.command()
    def declare_options(quiet: Annotated[bool, option] = False) -> None: ...

    return typer.main.get_command(app).params


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params.extend(_create_shared_options())

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would keep the last value of a repeated option, and drop the others."""
        *_, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and isinstance(option, TyperOption):
                is_repeatable = option.multiple or option.is_flag
                if not is_repeatable:
                    ctx.fail(f"{option.opts[0]} takes one value, but was given {count} times.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        if str(ctx.params.get("output")) == STANDARD_INPUT:
            message = "expected a path, got '-'. For results on standard output, use --json."
            raise typer.BadParameter(message, ctx, param_hint="--output")
        with suppress_messages(ctx.params.pop("quiet")), redirect_standard_input(ctx):
            return super().invoke(ctx)
