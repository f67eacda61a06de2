"""Functions that a test's process runs before it starts, to be slow, stuck, fragile or impatient."""

import math
import os
import signal
import time
from pathlib import Path
from unittest import mock

POISON = [402, 401, 400]


def _override(owner, **values):
    """Replace attributes for the rest of the process. One that the product no longer has is an error."""
    mock.patch.multiple(owner, **values).start()


def _before_forward(hook):
    """Call `hook(is_poisoned, forward)` before each forward pass."""
    from worker.models.decoder import Decoder

    forward = Decoder.forward

    def hooked(self, chunks):
        is_poisoned = any(list(chunk.tokens[-3:]) == POISON for chunk in chunks)
        hook(is_poisoned, lambda: forward(self, chunks))
        return forward(self, chunks)

    Decoder.forward = hooked


def paced():
    """Slow the worker down and make it obey `Cluster.holding`, since a tiny model finishes before a fault hits."""
    hold = Path(os.environ["HOLD_FILE"])
    steps = 0

    def allowed():
        try:
            return int(hold.read_text())
        except (FileNotFoundError, ValueError):  # there is no hold, or it is being written
            return math.inf

    def pace(_, forward):
        nonlocal steps
        time.sleep(0.005)
        steps = steps + 1 if allowed() < math.inf else 0
        while steps > allowed():
            forward()  # an engine that computes nothing loses its leases
            time.sleep(0.05)

    _before_forward(pace)


def dies_of_poison():
    def die(poisoned, _):
        if poisoned:
            os.kill(os.getpid(), signal.SIGKILL)

    paced()
    _before_forward(die)


def dies_after_poison_s_first_token():
    """Die two steps after a poisoned prompt's prefill, by when its first token has been published."""
    from worker.engine.engine import Engine

    step = Engine.step

    def step_or_die(engine):
        for state in engine._states.values():
            if state.request.prompt == POISON:
                state.num_steps = getattr(state, "num_steps", 0) + bool(state.sequence.num_computed)
                if state.num_steps == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
        return step(engine)

    Engine.step = step_or_die
    paced()


def endless_leases():
    from common.queue import messages

    paced()
    _override(messages, LEASE_S=3600)


def counts_decoded_events():
    from common.queue import logs

    decode = logs._decode_event

    def counted(record):
        os.write(2, b"decoded\n")
        return decode(record)

    _override(logs, _decode_event=counted)


def loses_its_device():
    import torch

    def fail(poisoned, _):
        if poisoned:
            raise torch.AcceleratorError("CUDA error: unspecified launch failure")

    _before_forward(fail)


def hangs_on_poison():
    from worker.serving import heartbeat

    def hang(poisoned, _):
        if poisoned:
            time.sleep(3600)

    _override(heartbeat, STUCK_S=5)
    _before_forward(hang)


def labours_on_poison():
    """Take one step that outlasts two leases, but keeps computing."""

    def labour(poisoned, forward):
        deadline = time.monotonic() + 6.5
        while poisoned and time.monotonic() < deadline:
            forward()
            time.sleep(0.05)

    _before_forward(labour)


def never_compiles():
    from worker.engine.sampling.grammar import Grammars

    _override(Grammars, compile=lambda *_: time.sleep(3600))


def masks_obey_holding():
    """Make no mask after a grammar's first while `Cluster.holding` lasts."""
    from worker.engine.sampling.grammar import GrammarConstraint

    hold = Path(os.environ["HOLD_FILE"])
    push = GrammarConstraint.push

    def held_push(self, token_id):
        while hold.exists():
            time.sleep(0.01)
        push(self, token_id)

    _override(GrammarConstraint, push=held_push)


def starves_soon():
    from worker.serving import background_turns

    paced()
    _override(background_turns, STARVATION_S=0.5, TURN_S=0.25)


def keeps_direct_requests():
    from api.jobs import preparer

    _override(preparer, DIRECT_TTL_S=86_400)


def short_waits():
    """Cut the API's waits from half a minute to seconds, and from seconds to less."""
    from api.background import batches, runner, webhooks
    from api.jobs import feed
    from common.queue import messages

    _override(messages, WATCH_S=3.0)
    _override(feed, WATCH_S=3.0, SILENCE_S=0.5)
    _override(runner, SWEEP_INTERVAL_S=0.2, BATCH_SLICE_S=1.0, BATCH_TIMEOUT_S=3.0)
    _override(batches, LINES_PER_WORKER=16)
    _override(webhooks, RETRY_DELAYS_S=(0.1, 0.1, 0.1))
