"""Turns a failure to read a model's file into a message for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from common.errors import StartupError, first_line, is_out_of_memory


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Report any exception as a StartupError about `what`. Libraries raise all manner of them at a damaged file."""
    try:
        yield
    except StartupError:
        raise
    except ImportError as error:
        raise StartupError(f"{what} needs a package that is missing or too old ({first_line(error)})") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise StartupError(
                f"memory ran out while {what} was loaded ({first_line(error)}): free some, or use a smaller model"
            ) from error
        raise StartupError(f"{what} cannot be read ({first_line(error)}): check the model's files") from error
