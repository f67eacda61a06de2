from common.generation import StepReport
from tests.support.engines import load_all
from worker.serving.pacing import Pacer


def step(num_tokens, forward_s, method="prefill"):
    return StepReport(method, 1, num_tokens, 0, plan_s=0, forward_s=forward_s, detokenize_s=0)


def test_steps_are_sized_by_recent_prefills_and_not_by_a_stall_or_a_small_step():
    pacer = Pacer()
    for report in step(100, 0.08), step(100, 9), step(200, 0.16), step(2, 1), step(2, 1), step(50, 1, "decode"):
        pacer.record(report)
    assert pacer.step_tokens == 48
    for _ in range(3):
        pacer.record(step(100, 0.16))
    assert pacer.step_tokens == 24


def test_an_operator_s_own_limit_turns_pacing_off(tiny):
    assert load_all(tiny).paces_prompts
    assert not load_all(tiny, max_batch_prefill_tokens=192).paces_prompts
