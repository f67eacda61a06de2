"""An agent's items become turns."""

from api.prompts.conversation import Call, Image, Turn
from api.protocols.agent_turns import TurnBuilder


def test_leading_instructions_become_paragraphs_and_later_ones_stay_in_place():
    builder = TurnBuilder()
    for parts in [""], ["One"], ["Two", Image("url")], ["Three"]:
        builder.add_instructions(parts)
    builder.add_user(["Hi"])
    builder.add_instructions(["Four"])
    assert [(turn.role, turn.parts) for turn in builder.turns()] == [
        ("system", ["One\n\nTwo", Image("url"), "Three"]),
        ("user", ["Hi"]),
        ("user", ["Four"]),
    ]


def test_thoughts_text_and_calls_become_one_turn():
    call = Call("a", "f", "{}")
    builder = TurnBuilder()
    for text in "One", "Two":
        builder.add_thought(text)
        builder.add_answer([text])
        builder.add_call(call)
    assert builder.turns() == [Turn("assistant", ["One", "Two"], thinking="One\n\nTwo", calls=[call, call])]
