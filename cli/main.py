"""Reads the command line and starts a role. A role's imports are slow, so they wait until it is chosen."""

import argparse
import difflib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cli import tgi
from cli.bench.arguments import add_bench
from cli.commands.arguments import add_commands
from cli.flags import Parser, add_flags, configure_libraries, flag, read_settings
from common import VERSION
from common.errors import STARTUP_FAILED, StartupError
from common.settings import ApiSettings, ServeSettings, Settings, WorkerSettings
from common.system.resources import allow_more_open_files, collect_garbage_rarely
from common.telemetry.logs import configure_logs

KILLED_BY = 128  # plus the signal's number, as shells report it

log = logging.getLogger(__name__)


def serve(settings: ServeSettings) -> None:
    from cli.serve.launcher import run_serve

    run_serve(settings)


def api(settings: ApiSettings) -> None:
    # transformers imports torch if it can, which would triple the API's memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from api.main import run_api

    run_api(settings)


def worker(settings: WorkerSettings) -> None:
    from worker.main import run_worker

    run_worker(settings)


class Role(NamedTuple):
    """A command that runs until it is stopped, and that takes its flags from a settings class."""

    run: Callable[[Any], None]
    settings: type[Settings]
    summary: str


ROLES = {
    "serve": Role(serve, ServeSettings, "Run Redis, the API and workers on this machine"),
    "api": Role(api, ApiSettings, "Run the HTTP API alone, joined to --redis-url"),
    "worker": Role(worker, WorkerSettings, "Run one worker, joined to --redis-url"),
}


def main() -> None:
    if os.getpid() == 1:  # a container's first process gets no signal that it does not handle
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(KILLED_BY + number))
    collect_garbage_rarely()
    allow_more_open_files()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would compete with the kernels'
    try:
        run, given = parse(sys.argv[1:])
        if isinstance(given, Settings):
            configure_libraries(given)
        run(given)
    except StartupError as error:
        print(f"tokenmill: {error}", file=sys.stderr)
        sys.exit(STARTUP_FAILED)
    except KeyboardInterrupt:
        sys.exit(KILLED_BY + signal.SIGINT)
    except BrokenPipeError:
        if isinstance(given, Settings):  # in a role, that is a fault
            raise
        os._exit(KILLED_BY + signal.SIGPIPE)  # a normal exit would write to the closed pipe again


def parse(arguments: list[str]) -> tuple[Callable[[Any], None], Settings | argparse.Namespace]:
    """Return the function to run and its argument: settings for a role, or else the parsed flags."""
    tgi.rename_variables()
    if tgi.is_launcher_line(arguments):
        arguments = ["serve", *arguments]
    namespace, unknown = _parser().parse_known_args(arguments)
    flags = vars(namespace)
    command = flags.pop("command")
    role = ROLES.get(command)
    if unknown:
        known_names = role.settings.model_fields if role else flags
        raise StartupError(_describe_unknown(command, unknown[0], known_names))
    if role:
        return role.run, _set_up_role(command, role, flags)
    configure_logs(command, "info")
    return flags.pop("run"), namespace


def _describe_unknown(command: str, argument: str, known_names: Iterable[str]) -> str:
    word = argument.partition("=")[0]
    similar = difflib.get_close_matches(word, map(flag, known_names), n=1, cutoff=0.75)
    advice = f"did you mean {similar[0]}?" if similar else f"see `tokenmill {command} --help`"
    return f"`{command}` does not take {word}: {advice}"


def _set_up_role(name: str, role: Role, flags: dict[str, Any]) -> Settings:
    """Read a role's settings and start its log."""
    shows_platform = flags.pop("env", False)
    config = flags.pop("config")
    warnings = tgi.take_unused(flags)
    settings = read_settings(role.settings, flags, config)
    configure_logs(name, settings.log_level, as_json=settings.json_output)
    for warning in warnings:
        log.warning(warning)
    if shows_platform:
        _log_platform()
    return settings


def _log_platform() -> None:
    import platform
    from importlib.metadata import version

    versions = ", ".join(f"{package} {version(package)}" for package in ("tokenmill", "torch", "transformers"))
    log.info("%s, Python %s, %s", platform.platform(), platform.python_version(), versions)


def _print_completion(arguments: argparse.Namespace) -> None:
    from cli.commands.completion import script

    print(script(_parser(), arguments.shell))


def _parser() -> Parser:
    parser = Parser(prog="tokenmill", description="Serves language models. Flags with no command mean `serve`.")
    parser.add_argument("--version", action="version", version=f"tokenmill {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, role in ROLES.items():
        description = f"{role.summary}. Each flag is also a variable: --model-id is MODEL_ID."
        subparser = commands.add_parser(
            name, help=role.summary, usage="%(prog)s [flags]", description=description, allow_abbrev=False
        )
        add_flags(subparser, role.settings)
        tgi.add_unused_flags(subparser)
        subparser.add_argument("--config", type=Path, metavar="FILE", help="A TOML file of settings. Flags win over it")
        subparser.add_argument("-e", "--env", action="store_true", help="Log the platform and the versions")

    add_commands(commands)
    add_bench(commands)
    summary = "Print a script that completes these commands and their flags"
    completion = commands.add_parser("completion", help=summary, description='Try: eval "$(tokenmill completion bash)"')
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))
    completion.set_defaults(run=_print_completion)
    return parser
