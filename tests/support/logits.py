"""A model's logits against transformers'."""

import torch

from common.generation import GenerationRequest, SamplingParams
from worker.engine.scheduler import UNLIMITED, Scheduler, Work
from worker.engine.sequence import SequenceState


class _Texts:
    """Takes known texts through a model as the scheduler plans it, and compares the logits with a reference's."""

    def __init__(self, model, reference):
        self.model = model
        self.reference = reference
        self.scheduler = Scheduler(model.capacity)
        self.texts = {}
        self.errors = []

    def add(self, text, prompt_length):
        sequence = SequenceState(str(len(self.texts)), text[:prompt_length])
        self.texts[sequence] = text, self.reference(torch.tensor([text])).logits[0]
        self.scheduler.add(sequence)
        return sequence

    def step(self, limit=UNLIMITED, num_right_drafts=None):
        """Run a step of at most `limit` tokens. Any right drafts are followed by a wrong one."""
        self.scheduler.step_limit = limit
        plan = self.scheduler.plan()
        chunks = []
        for sequence, count in plan:
            drafts = []
            if num_right_drafts is not None:
                drafts = self.texts[sequence][0][len(sequence.tokens) :][: num_right_drafts + 1]
                drafts[-1] ^= 1
                assert self.scheduler.cache.try_to_add_drafts(sequence, len(drafts), spare=0)
            num_logits = 1 + len(drafts) if count == sequence.num_pending else 0
            chunks.append(sequence.next_chunk(count, drafts, num_logits=num_logits))

        logits = self.model.forward(chunks).float().cpu()
        for work, rows in zip(plan, logits.split([chunk.num_logits for chunk in chunks]), strict=True):
            self.scheduler.record(work)
            for index, row in enumerate(rows[: 1 + (num_right_drafts or 0)]):
                if index:
                    self.scheduler.record(Work(work.sequence, 1))
                self._check_and_append(work.sequence, row)

    def _check_and_append(self, sequence, logits):
        text, expected = self.texts[sequence]
        length = len(sequence.tokens)
        self.errors.append((logits - expected[length - 1]).abs().max())
        sequence.tokens.append(text[length])


def worst_error(model, reference, ids):
    """Return the largest error through prefill, chunks, decode, a shared prefix, drafts and preemption.

    The texts have 150 tokens, and are cut from 186 `ids`.
    """
    texts = _Texts(model, reference)
    scheduler = texts.scheduler
    whole = texts.add(ids[:150], prompt_length=149)
    whole.salt(0, b"apart")
    texts.step()
    scheduler.remove(whole)

    first = texts.add(ids[:150], prompt_length=72)
    texts.step(limit=7)
    texts.step()
    # A decode beside a prompt that starts from the first one's pages.
    second = texts.add(ids[:64] + ids[100:186], prompt_length=120)
    texts.step()
    assert second.num_cached == 64 - 64 % model.capacity.page_size
    for num_right_drafts in None, None, 2, None, 0, 3, None, None:
        texts.step(num_right_drafts=num_right_drafts)
    scheduler.restart(first)
    for _ in range(3):
        texts.step()
    assert len(texts.errors) == 36
    return torch.stack(texts.errors).max()


def logprob_errors(engine, ids, expected):
    """Return a row for each position: the error for the text's own token, and then for the 5 likeliest."""
    engine.add("text", GenerationRequest(ids, 1, SamplingParams(), score_prompt=True, num_alternatives=5))
    while not (outcomes := engine.step()):
        pass
    [(_, first_token)] = outcomes
    rows = [[token, *token.alternatives] for token in first_token.prompt[1:]]
    actual = torch.tensor([[token.logprob for token in row] for row in rows])
    return (actual - expected.gather(1, torch.tensor([[token.id for token in row] for row in rows]))).abs()


def assert_as_transformers(tokens, reference, prompt, atol=2e-4, **inputs):
    """Check that the tokens and logprobs are those of the reference's greedy generation."""
    options = {"max_new_tokens": len(tokens), "eos_token_id": None, "forced_eos_token_id": None, "do_sample": False}
    ids = torch.tensor([prompt])
    output = reference.generate(
        ids, attention_mask=torch.ones_like(ids), **options | inputs, output_scores=True, return_dict_in_generate=True
    )
    logprobs, expected = torch.cat(output.scores).log_softmax(1).max(1)
    assert [token.id for token in tokens] == expected.tolist()
    torch.testing.assert_close(torch.tensor([token.logprob for token in tokens]), logprobs, atol=atol, rtol=0)
