"""Reads the command line and starts a role. A role's imports are slow, so they wait until it is chosen."""

import difflib
import os
import sys
from collections.abc import Callable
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


class Command(NamedTuple):
    run: Callable[[Any], None]
    settings: type[Settings]
    summary: str


COMMANDS = {
    "serve": Command(serve, ServeSettings, "Run Redis, the API and workers on this machine"),
    "api": Command(api, ApiSettings, "Run the HTTP API alone, joined to --redis-url"),
    "worker": Command(worker, WorkerSettings, "Run one worker, joined to --redis-url"),
}


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would compete with the kernels'
    try:
        name, settings = parse(sys.argv[1:])
        configure_logs(name, settings.log_level)
        COMMANDS[name].run(settings)
    except StartupError as error:
        print(f"tokenmill: {error}", file=sys.stderr)
        sys.exit(STARTUP_FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def parse(arguments: list[str]) -> tuple[str, Settings]:
    parser = Parser(prog="tokenmill", description="Serves language models.")
    parser.add_argument("--version", action="version", version=f"tokenmill {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.summary,
            usage="%(prog)s [flags]",
            description=f"{command.summary}. Each flag is also a variable: --model-id is MODEL_ID.",
            allow_abbrev=False,
        )
        add_flags(subparser, command.settings)

    namespace, unknown = parser.parse_known_args(arguments)
    flags = vars(namespace)
    name = flags.pop("command")
    settings = COMMANDS[name].settings
    if unknown:
        word = unknown[0].partition("=")[0]
        close = difflib.get_close_matches(word, map(flag, settings.model_fields), n=1, cutoff=0.75)
        mend = f"did you mean {close[0]}?" if close else f"see `tokenmill {name} --help`"
        raise StartupError(f"`{name}` does not take {word}: {mend}")
    return name, read_settings(settings, flags)
