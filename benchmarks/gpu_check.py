"""Measures the engine on a GPU, and then runs the GPU tests. It needs no network, no Redis and no installation.

Results are printed and written as they come, so a run that is cut off keeps what it has found.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.gpu_cases import CASES, run_case
from cli.bench.report import format_figure
from worker.kernels.choice import choose_device

ROOT = Path(__file__).parents[1]
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--confcutdir", "tests/gpu"
BENCHMARK_SHARE = 0.65  # of the time
MAX_TEST_PROCESSES = 8


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check"), help="a folder for the figures and logs")
    parser.add_argument("--minutes", type=float, default=8, help="what has not finished by then is stopped")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES), help="what to measure")
    parser.add_argument("--tests", default="", help="run only the tests that match, as pytest's -k does")
    parser.add_argument("--shapes", type=Path, default=ROOT / "benchmarks/shapes", help="the folder of the configs")
    parser.add_argument("--max-batch-size", type=int, default=256)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only-case", help=argparse.SUPPRESS)
    return parser.parse_args()


def measure_case(name, arguments):
    """Run one case in this process."""
    logging.basicConfig(format="%(message)s", filename=arguments.output / f"{name}.log")
    logging.getLogger("worker").setLevel(logging.INFO)
    for figure in run_case(CASES[name], arguments.shapes, choose_device(arguments.device), arguments.max_batch_size):
        with (arguments.output / "figures.jsonl").open("a") as file:
            print(json.dumps({"case": name} | figure), file=file)
        found = [
            f"{key} {format_figure(value)}" for key, value in figure.items() if key != "step" and value is not None
        ]
        print(f"{name}, {figure['step']}: {', '.join(found)}", flush=True)


def run_benchmarks(arguments, deadline):
    """Give each case a process of its own, so that one that crashes or hangs costs no other. Return what failed."""
    failures = []
    for index, name in enumerate(arguments.cases):
        time_left_s = deadline - time.monotonic()
        limit_s = min(time_left_s, 2 * time_left_s / (len(arguments.cases) - index))  # twice an even share
        process = subprocess.Popen([sys.executable, "-m", "benchmarks.gpu_check", *sys.argv[1:], "--only-case", name])
        if problem := finish(process, limit_s):
            failures.append(f"The case {name} {problem}")
    return failures


def run_tests(arguments, deadline):
    """Deal the tests out to several processes. Return what failed."""
    listing = subprocess.check_output(
        [*PYTEST, "--collect-only", "-k", arguments.tests, "tests/gpu"], text=True, cwd=ROOT
    )
    tests = [line for line in listing.splitlines() if "::" in line]
    num_processes = min(MAX_TEST_PROCESSES, max(1, os.cpu_count() // 2), len(tests))
    processes = {}
    for index in range(num_processes):
        log = arguments.output / f"tests-{index}.log"
        with log.open("w") as file:
            processes[log] = subprocess.Popen(
                [*PYTEST, *tests[index::num_processes]], stdout=file, stderr=file, cwd=ROOT
            )

    failures = []
    for log, process in processes.items():
        if problem := finish(process, deadline - time.monotonic()):
            failures.append(f"The tests in {log} {problem}")
        print(f"{log.name}: {log.read_text().rstrip().rpartition(os.linesep)[2]}", flush=True)
    return failures


def finish(process, limit_s):
    """Wait for a process, and say what went wrong with it, if anything did."""
    try:
        return "failed" if process.wait(max(0, limit_s)) else None
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return "ran out of time"


def main():
    arguments = parse_arguments()
    if arguments.only_case:
        measure_case(arguments.only_case, arguments)
        return
    began = time.monotonic()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Without one, `make test` runs the GPU tests on a simulation")
    os.environ["HF_HUB_OFFLINE"] = "1"
    arguments.output.mkdir(parents=True, exist_ok=True)
    name = torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device
    print(f"{name}, with torch {torch.__version__}. The figures and logs go to {arguments.output}", flush=True)

    limit_s = 60 * arguments.minutes
    failures = run_benchmarks(arguments, began + BENCHMARK_SHARE * limit_s)
    failures += run_tests(arguments, began + limit_s)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
