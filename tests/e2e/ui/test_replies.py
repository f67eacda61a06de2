"""How the playground shows a reply: Markdown, code, thinking and tool calls."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.checkpoints import TEMPLATE, VOCAB_SIZE, save_tiny
from tests.support.page import add_to_requests, answer, ask, request_of, show_source, shown_reply

pytestmark = pytest.mark.slow

# Shows a text in pieces of a given size, as a stream would. Returns what was built, without shading or attributes.
RENDER = """async ([text, size]) => {
    const { emptyPassage, extendPassage, markdownView } = await import("./ui/passage.js");
    const passage = emptyPassage();
    const target = document.createElement("div");
    const update = markdownView(target, passage);
    for (let at = 0; at < text.length; at += size) {
        extendPassage(passage, text.slice(at, at + size), [0]);
        update();
    }
    const write = (node) => {
        if (node.matches(".token")) return node.textContent;
        if (node.matches(".code")) return write(node.lastChild);
        const inner = [...node.children].map(write).join("");
        return `{${[node.localName, node.href, node.value].filter(Boolean).join(" ")}|${inner}}`;
    };
    return [...target.children].map(write).join("");
}"""
RENDERINGS = {
    "one\ntwo\n\nthree": "{p|one\ntwo}{p|three}",
    "# A\n###### B\n#no": "{h3|A}{h6|B}{p|#no}",
    "*a* **b** ***c*** ~~d~~ _e_": "{p|{em|a} {strong|b} {em|{strong|c}} {del|d} {em|e}}",
    "**a (*b*)**, **c *d***": "{p|{strong|a ({em|b})}, {strong|c {em|d}}}",
    "snake_case_name, 2*3*4, a * b, **open, ~5": "{p|snake_case_name, 2*3*4, a * b, **open, ~5}",
    r"\*a\* `*b*` ``c`d`` `C:\` `": r"{p|*a* {code|*b*} {code|c`d} {code|C:\} `}",
    "```py\n  # *a*\n\n<b>\n```\nafter": "{pre|  # *a*\n\n<b>}{p|after}",
    "````\n```\n````": "{pre|```}",
    "~~~\nstill open": "{pre|still open}",
    "- a\n  - b\n\n- c\n* * *": "{ul|{li|{p|a}{ul|{li|{p|b}}}}{li|{p|c}}}{hr|}",
    "3. a\n   ```\n   b\n   ```\n4. c\nd": "{ol|{li 3|{p|a}{pre|b}}{li 4|{p|c}}}{p|d}",
    "> a\n> > b\n\nc": "{blockquote|{p|a}{blockquote|{p|b}}}{p|c}",
    "| a | b |\n|--|-:|\n| c \\| d | e | f |": "{table|{tr|{th|a}{th|b}}{tr|{td|c | d}{td|e | f}}}",
    "*a* \\(b^*, c^*\\) **$5** or **$6**": "{p|{em|a} \\(b^*, c^*\\) {strong|$5} or {strong|$6}}",
    "a\n\\[\n- b \\\\\n\\{c\\}\n\\]\n*d*": "{p|a}{p|\\[\n- b \\\\\n\\{c\\}\n\\]}{p|{em|d}}",
    "$$\n# a\n\n# b": "{p|$$\n# a}{h3|b}",
    "a | b\nc | d": "{p|a | b\nc | d}",
    "# A\r\n\r\n```\r\nb\r\n```\r\n": "{h3|A\r}{pre|b\r}",
    '[a *b*](https://x.test/c_(d) "t")': "{p|{a https://x.test/c_(d)|a {em|b}}}",
    "(see https://x.test/a_b_c).": "{p|(see {a https://x.test/a_b_c|https://x.test/a_b_c}).}",
    "![a](https://x.test/a.png) [b](mailto:b@x.test)": "{p|{a https://x.test/a.png|a} {a mailto:b@x.test|b}}",
}
ONLY_TEXT = [
    r"\(a_i\) \[x\] \(\{b\}^*, c^*\) $\{d\}^*, e^*$ $$f \\ g$$ \] \(",
    "<script>alert(1)</script><img src=x onerror=alert(1)> &lt;",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](\x01javascript:alert(1)) [d](vbscript:x)",
    "[a](data:text/html,x) ![b](data:image/png;base64,AA) [c](file:///etc/passwd) [d](blob:x)",
    "[a](//x.test) [b](/pool) [c](#d) [e] [f]( x[1](2)",
]
REPLY = "## Steps\n1. **Run** `it`\n\n```sh\necho '<b>' *a*\n```\n![x](http://127.0.0.1:1/x.png) <img src=x>"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"unit": {"const": "C"}}}}}]


def test_markdown_is_the_same_however_the_stream_is_cut(api, visit):
    page = visit(api)
    for text, expected in (RENDERINGS | {text: f"{{p|{text}}}" for text in ONLY_TEXT}).items():
        for size in 1, 3, len(text):
            assert page.evaluate(RENDER, [text, size]) == expected


def test_hostile_markdown_nests_only_so_deep_and_loses_no_text(api, visit):
    page = visit(api)
    for unit in ">", "- ", "*x ", "[", "_x *x ", "`x`` ", "[x](", "|x", r"\(x", r"\[x", "$x ":
        text = f"{unit * 20_000}end{' x*' * 100}\n{'|-' * 20_000}"
        built = page.evaluate(RENDER, [text, len(text)])
        assert built.count("x") == text.count("x")
        depth = 0
        for brace in re.findall("[{}]", built):
            depth += 1 if brace == "{" else -1
            assert depth < 64


@pytest.mark.parametrize(
    "block",
    ["|a" * 64 + "\n" + "|-" * 64 + "\n|" * 100, "- a\n" * 10_000 + "- b", "> - *a*\n" * 1000 + ">", "*a* " * 3000],
    ids=["table", "list", "nested", "emphasis"],
)
def test_a_block_of_too_many_elements_is_shown_as_text(api, visit, block):
    text = f"*a*\n\n{block}\n# b"
    assert visit(api).evaluate(RENDER, [text, len(text) // 3]) == f"{{p|{{em|a}}}}{{div|{block}}}{{h3|b}}"


def test_the_rest_of_a_reply_of_too_many_blocks_is_shown_as_text(api, visit):
    text = "# a\n" * 9000
    rest = ("# a\n" * 1000).strip()
    assert visit(api).evaluate(RENDER, [text, len(text) // 3]) == "{h3|a}" * 8000 + f"{{div|{rest}}}"


def test_a_reply_is_rendered_safely_and_sent_back_as_it_was_written(api, visit):
    page = visit(api, permissions=["clipboard-read", "clipboard-write"])
    pattern = re.sub(r"[*.()\[\]]", r"\\\g<0>", REPLY)
    add_to_requests(page, response_format={"type": "regex", "value": pattern})
    ask(page, "How?", max_tokens=200)
    answer(page)
    reply = page.locator(".reply")
    expect(reply.get_by_role("heading")).to_have_text("Steps")
    expect(reply.locator("li strong")).to_have_text("Run")
    expect(reply.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    assert reply.locator("img, b").count() == 0
    reply.get_by_role("button", name="Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "echo '<b>' *a*"
    show_source(page)
    assert shown_reply(page) == REPLY
    assert request_of(page, "More").post_data_json["messages"][1]["content"] == REPLY


def test_thinking_and_tool_calls_are_shown_as_such_and_sent_back(cluster, tmp_path, visit):
    template = f"{{# <tool_call> </think> #}}{{{{ tools | tojson }}}}{TEMPLATE}<think>"
    markers = ["</think>", "<tool_call>", "</tool_call>"]
    cluster.settings["model_id"] = str(save_tiny(tmp_path / "model", template=template, markers=markers))
    cluster.worker()
    api = cluster.api()
    page = visit(api)
    add_to_requests(page, logit_bias={VOCAB_SIZE: 3}, parallel_tool_calls=False)
    settings = {"tools": json.dumps(TOOLS), "tool_choice": "required", "temperature": 1, "seed": 3, "max_tokens": 2500}
    job_id = request_of(page, "Is it cold?", **settings).response().json()["id"]
    assert answer(page) == ""
    message = api.job(job_id, wait=60)["result"]["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert page.locator(".thinking div").text_content() == message["reasoning_content"]
    expect(page.locator(".call .head")).to_have_text("Tool call weather")
    assert page.locator(".call pre").text_content() == call["function"]["arguments"]

    page.get_by_label("Result").fill("3 degrees")
    page.reload()
    request = request_of(page, "", **settings)
    assert request.response().status == 202
    assert request.post_data_json["messages"][1:] == [
        {key: value for key, value in message.items() if key != "reasoning"} | {"content": ""},
        {"role": "tool", "tool_call_id": call["id"], "name": "weather", "content": "3 degrees"},
    ]
