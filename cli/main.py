"""Reads the command line and starts a role. A role's imports are slow, so they wait until it is chosen."""

import argparse
import difflib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from cli.flags import Parser, add_flags, flag, read_settings
from common import VERSION
from common.errors import STARTUP_FAILED, StartupError
from common.logs import configure_logs
from common.settings import ApiSettings, ServeSettings, Settings, WorkerSettings

INTERRUPTED = 130


def serve(settings: ServeSettings) -> None:
    from cli.serve import run_serve

    run_serve(settings)


def api(settings: ApiSettings) -> None:
    # transformers imports torch if it can, which would triple the API's memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from api.main import run_api

    run_api(settings)


def worker(settings: WorkerSettings) -> None:
    from worker.main import run_worker

    run_worker(settings)


def batch(arguments: argparse.Namespace) -> None:
    from cli.batch import run_batch

    run_batch(arguments.input, arguments.output, arguments.url)


class Role(NamedTuple):
    run: Callable[[Any], None]
    settings: type[Settings]
    summary: str


ROLES = {
    "serve": Role(serve, ServeSettings, "Run Redis, the API and workers on this machine"),
    "api": Role(api, ApiSettings, "Run the HTTP API alone, joined to --redis-url"),
    "worker": Role(worker, WorkerSettings, "Run one worker, joined to --redis-url"),
}


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would compete with the kernels'
    try:
        run, given = parse(sys.argv[1:])
        configure_logs(run.__name__, given.log_level if isinstance(given, Settings) else "info")
        run(given)
    except StartupError as error:
        print(f"tokenmill: {error}", file=sys.stderr)
        sys.exit(STARTUP_FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def parse(arguments: list[str]) -> tuple[Callable[[Any], None], Settings | argparse.Namespace]:
    """A role with its settings, or a tool with its arguments."""
    namespace, unknown = _parser().parse_known_args(arguments)
    flags = vars(namespace)
    name = flags.pop("command")
    role = ROLES.get(name)
    if unknown:
        word = unknown[0].partition("=")[0]
        close = difflib.get_close_matches(word, map(flag, role.settings.model_fields if role else flags), 1, 0.75)
        mend = f"did you mean {close[0]}?" if close else f"see `tokenmill {name} --help`"
        raise StartupError(f"`{name}` does not take {word}: {mend}")
    return (role.run, read_settings(role.settings, flags)) if role else (flags.pop("tool"), namespace)


def _parser() -> Parser:
    parser = Parser(prog="tokenmill", description="Serves language models.")
    parser.add_argument("--version", action="version", version=f"tokenmill {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, role in ROLES.items():
        description = f"{role.summary}. Each flag is also a variable: --model-id is MODEL_ID."
        subparser = commands.add_parser(
            name, help=role.summary, usage="%(prog)s [flags]", description=description, allow_abbrev=False
        )
        add_flags(subparser, role.settings)

    summary = "Run a file of requests as a batch"
    tool = commands.add_parser("batch", help=summary, description=f"{summary}. If interrupted, run it again.")
    tool.add_argument("input", type=Path, metavar="IN.jsonl", help="A request on each line, bare or as OpenAI wraps it")
    tool.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="Gets an answer for each")
    tool.add_argument("--url", default="http://127.0.0.1:3000", help="The server [%(default)s]")
    tool.set_defaults(tool=batch)
    return parser
