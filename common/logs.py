"""One log format for every role."""

import logging


def configure_logs(role: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {role}: %(message)s", datefmt="%H:%M:%S")
    for package in "api", "cli", "common", "worker":
        logging.getLogger(package).setLevel(level.upper())
