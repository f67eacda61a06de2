"""The command line. Its imports are light, since every command's help is built with it."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from cli.bench.workloads import WORKLOADS
from cli.flags import add_flags, number
from common.settings import WorkerSettings

ENGINE_SETTINGS = (
    "model_id",
    "revision",
    "device",
    "kernels",
    "dtype",
    "quantize",
    "threads",
    "max_batch_prefill_tokens",
    "max_batch_total_tokens",
    "cache_memory_fraction",
    "cuda_graphs",
)


def add_bench(commands: Any) -> None:
    bench = commands.add_parser("bench", help="Measure an engine or a server", description="Measure speed.")
    kinds = bench.add_subparsers(required=True, metavar="WHAT", dest="what")
    for name, summary, add_options, run in (
        ("engine", "Prefill and decode by batch size, with no HTTP or queue", _engine_options, _engine),
        ("url", "Load any OpenAI-style servers, in alternation", _url_options, _url),
    ):
        parser = kinds.add_parser(name, help=summary, description=f"{summary}.", allow_abbrev=False)
        add_options(parser)
        option = parser.add_argument_group("Output").add_argument
        option("--json", type=Path, metavar="FILE", help="Also write the figures here")
        option("--plot", type=Path, metavar="FILE", help="Draw latency against throughput: .png, .svg or .pdf")
        option("--overwrite", action="store_true", help="Replace those files if they are already there")
        parser.set_defaults(run=run)


def _engine(arguments: argparse.Namespace) -> None:
    from cli.bench.local import bench_engine

    bench_engine(arguments)


def _url(arguments: argparse.Namespace) -> None:
    from cli.bench.servers import bench_servers

    bench_servers(arguments)


def _engine_options(parser: argparse.ArgumentParser) -> None:
    count = number(int, 1)
    option = parser.add_argument
    option(
        "-t",
        "--tokenizer-name",
        dest="model_id",
        action="append",
        metavar="ID",
        default=argparse.SUPPRESS,
        help="TGI's name for --model-id",
    )
    option("--random-weights", type=Path, metavar="CONFIG.json", help="Run a model of this shape, with no download")
    option("-b", "--batch-size", type=count, nargs="+", action="extend", metavar="N", help="Sequences [1 2 4 8 16 32]")
    option("-s", "--sequence-length", type=count, default=10, metavar="N", help="Tokens in a prompt [%(default)s]")
    option("-d", "--decode-length", type=number(int, 2), default=8, metavar="N", help="New tokens [%(default)s]")
    option("-r", "--runs", type=count, default=10, metavar="N", help="Runs of each batch size [%(default)s]")
    option("-w", "--warmups", type=number(int, 0), default=1, metavar="N", help="Runs before those [%(default)s]")
    add_flags(parser, WorkerSettings, only=ENGINE_SETTINGS)

    share = number(float, 1e-6, 1)
    option = parser.add_argument_group("Sampling").add_argument
    option("--do-sample", action="store_true", help="Sample, as the next four flags also do. Unset: greedy")
    option("--temperature", type=number(float, 0), metavar="X", help="Divides the logits")
    option("--top-k", type=count, metavar="N", help="Keep this many tokens")
    option("--top-p", type=share, metavar="X", help="Keep the likeliest tokens, up to this share")
    option("--typical-p", type=share, metavar="X", help="Keep the most typical tokens, up to this share")
    option("--repetition-penalty", type=number(float, 1e-6), metavar="X", help="Penalize the tokens that have come")
    option("--frequency-penalty", type=number(float, -2, 2), metavar="X", help="Penalize them by their count")
    option("--watermark", action="store_true", help="Watermark the text")
    option("--top-n-tokens", type=number(int, 0), default=0, metavar="N", help="Alternatives with each token")


def _url_options(parser: argparse.ArgumentParser) -> None:
    count = number(int, 1)
    option = parser.add_argument
    option(
        "urls",
        nargs="+",
        metavar="URL",
        help="A server, such as http://127.0.0.1:3000. The first is compared with the rest",
    )
    option("--model", metavar="ID", help="The model to ask for. Unset: the first that each server lists")
    option("--api-key", default=os.environ.get("API_KEY"), metavar="KEY", help="Sent to every server [$API_KEY]")
    option("--rounds", type=count, default=3, metavar="N", help="Runs of each load on each server [%(default)s]")
    option("--timeout", type=number(float, 0.001), default=300, metavar="S", help="The longest silence [%(default)s]")

    load = parser.add_argument_group("Load")
    load.add_argument(
        "--workload",
        nargs="+",
        choices=WORKLOADS,
        metavar="NAME",
        help=f"Any of {', '.join(WORKLOADS)}. Unset: all that suit the model, or one if another flag here is given",
    )
    option = load.add_mutually_exclusive_group().add_argument
    option("--concurrency", type=count, nargs="+", metavar="N", help="Sweep over these numbers of clients")
    option("--rate", type=number(float, 0.001), nargs="+", metavar="X", help="Sweep over these requests a second")
    option = load.add_argument
    option("--requests", type=count, metavar="N", help="Requests in a run. Unset: the workload's, for each client")
    option("--new-tokens", type=count, metavar="N", help="Tokens to ask for")
    option(
        "--body", type=_json_object, default={}, metavar="JSON", help="Fields to add to each request; null removes one"
    )
    option = load.add_mutually_exclusive_group().add_argument
    option("--prompt-tokens", type=count, metavar="N", help="Tokens in a prompt, apart from a shared prefix")
    option("--prompt-file", type=Path, metavar="FILE", help="Send this text each time, which a server may cache")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object") from error
