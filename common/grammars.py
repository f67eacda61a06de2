"""What checking a grammar and following it must agree on."""

import threading

from llguidance import LLParserLimits

LIMITS = LLParserLimits(max_items_in_row=20_000)  # the default fails an object with 600 optional properties
STACK_BYTES = 256 << 20  # address space, not memory


def deepen_stacks() -> None:
    """For threads yet to start. llguidance recurses along a schema's references, and a long chain overflows 8 MB."""
    threading.stack_size(STACK_BYTES)
