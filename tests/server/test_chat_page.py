"""The page at the server's root, in Chromium. $SCREENSHOTS names a folder to keep pictures in."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from server_support import DEVICE_FAILURE, PATIENCE

BROWSERS = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
ENDLESS = "word " * 20_000

SAMPLE = """## Three straits

A **strait** is a *narrow* passage between two seas; see [the atlas](https://atlas.example/a_(b)).

1. Gibraltar, with `14 km` at its narrowest
   - Spain
   - Morocco
2. Bosporus

| Strait | Between | Width (km) |
|---|:-:|--:|
| Dover | England and France | 33 |
| Bering | Russia and Alaska | 82 |

```python
def narrowest(straits):
    return min(straits, key=lambda strait: strait.width_km)  # <b>ties</b> go to the first of them
```

> Straits carry most of the world's trade."""

HOSTILE = """<script>window.owned = 1</script><img src=x onerror="window.owned = 1">
[a](javascript:window.owned=1) [b](JaVa\tScript:1) [c](data:text/html,x)
[d](/metrics) [e](//x.example)
![leak](https://img.example/secret.png) [f](https://x.example/"onmouseover="window.owned=1)

```"><svg onload=alert(1)>
</code></pre><style>*{display:none}</style>"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip("THE CHAT PAGE IS NOT TESTED: needs Chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000 / 4)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if that calls any other address, or breaks a policy."""
    pages, faults = [], []

    def block(route):
        faults.append(route.request.url)
        route.abort()

    def note(line):
        if "Failed to load" not in line.text:  # as after an error status, which the page shows
            faults.append(line.text)

    def open_page(server, **options):
        page = browser.new_page(**{"viewport": {"width": 1000, "height": 860}} | options)
        pages.append(page)
        page.route(lambda url: not url.startswith(server.url + "/"), block)
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", note)
        page.goto(server.url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []


def send(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def converse(page, server, answer, question="Hi", reasoning="Hm."):
    with server.script(f"{reasoning}\n</think>\n\n{answer}"):
        body = send(page, question)
        expect(page.locator("#send")).to_be_visible()
    return body


def keep_picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png")


def test_the_page_allows_nothing_but_its_own_code_and_server(hybrid_server):
    response = hybrid_server.get("/")
    policy = dict(p.split(" ", 1) for p in response.headers["Content-Security-Policy"].split("; "))
    assert response.status_code == 200 and response.headers["Content-Type"].startswith("text/html")
    assert policy["default-src"] == policy["frame-ancestors"] == policy["trusted-types"] == "'none'"
    assert policy["connect-src"] == "'self'"
    for kind in ["script-src", "style-src"]:
        assert re.fullmatch("'sha256-[^ ]{44}'", policy[kind])


@pytest.mark.parametrize(("scheme", "width"), [("light", 1000), ("dark", 360)])
def test_markdown_and_folded_reasoning(visit, scripted, scheme, width):
    page = visit(scripted, color_scheme=scheme, viewport={"width": width, "height": 860})
    expect(page.locator("#model")).to_have_text("hybrid")
    expect(page.get_by_label("Message")).to_be_focused()
    keep_picture(page, f"empty-{scheme}-{width}")
    converse(page, scripted, SAMPLE, "Tell me about straits.", "They want an overview.")
    for selector, texts in {
        "h3": ["Three straits"],
        "strong": ["strait"],
        "em": ["narrow"],
        "a[href='https://atlas.example/a_(b)']": ["the atlas"],
        "ol > li > ul > li": ["Spain", "Morocco"],
        "li code": ["14 km"],
        "td.right": ["33", "82"],
        "pre code": [re.compile("^def narrowest.*<b>ties</b>", re.DOTALL)],
        "blockquote": ["Straits carry most of the world's trade."],
    }.items():
        expect(page.locator(f".answer {selector}")).to_have_text(texts)
    expect(page.get_by_text("They want an overview.")).to_be_hidden()
    keep_picture(page, f"answer-{scheme}-{width}")
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("They want an overview.")).to_be_visible()
    keep_picture(page, f"reasoning-{scheme}-{width}")

    for selector in ["html", "main"]:
        assert page.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth")
    ground = page.locator("body").evaluate("node => getComputedStyle(node).backgroundColor")
    assert (ground == "rgb(255, 255, 255)") == (scheme == "light")


def test_hostile_text_stays_text(visit, scripted):
    page = visit(scripted)
    converse(page, scripted, HOSTILE, question=HOSTILE, reasoning=HOSTILE)
    tags = page.locator("section *").evaluate_all("nodes => nodes.map(node => node.localName)")
    assert set(tags) == {"div", "details", "summary", "p", "a", "pre", "code"}
    assert page.locator("a").evaluate_all("links => links.map(a => [a.origin, a.rel])") == [
        [origin, "noopener noreferrer"] for origin in ["https://img.example", "https://x.example"]
    ]
    for part in [".question", ".reasoning", ".answer"]:
        expect(page.locator(part)).to_contain_text("<script>window.owned = 1</script>")
    assert page.evaluate("window.owned") is None
    keep_picture(page, "hostile")


@pytest.fixture(scope="module")
def render(browser):
    """Gives the HTML of a text, after showing each of its prefixes if `streamed` is set."""
    page = browser.new_page()
    page.add_script_tag(path=Path(__file__).parents[2] / "src/server/page/markdown.js")
    script = """([text, streamed]) => {
        const parent = document.createElement("div"), show = markdownView(parent);
        for (let end = 0; streamed && end < text.length; ++end) show(text.slice(0, end));
        show(text);
        return parent.innerHTML;
    }"""
    return lambda text, streamed=False: page.evaluate(script, [text, streamed])


def test_markdown_forms(render):
    for text, html in {
        "a_b_c and 2*3*4 and a * b": "<p>a_b_c and 2*3*4 and a * b</p>",
        "**a *b* c**d _e_": "<p><strong>a <em>b</em> c</strong>d <em>e</em></p>",
        "**a *b***": "<p><strong>a <em>b</em></strong></p>",
        "***a*** ~~b~~ ~c": "<p><strong><em>a</em></strong> <del>b</del> ~c</p>",
        r"\*a\* ``b`*c*`` `d": "<p>*a* <code>b`*c*</code> `d</p>",
        r"\(x\) and \[y\]": r"<p>\(x\) and \[y\]</p>",
        "3. a\n\n4. b\n- c": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol>'
        "<ul><li><p>c</p></li></ul>",
        "- a\n  ```\n  b\n\n  ```": "<ul><li><p>a</p><pre><code>b\n</code></pre></li></ul>",
        "````\n```\n````\n---\n#no": "<pre><code>```</code></pre><hr><p>#no</p>",
        "```\n# open": "<pre><code># open</code></pre>",
    }.items():
        assert render(text) == html
    assert ">https://a.example/b_c</a>)." in render("(https://a.example/b_c).")


def test_streamed_markdown_ends_as_whole_markdown(render):
    for text in [SAMPLE, HOSTILE]:
        assert render(text, streamed=True) == render(text)


@pytest.mark.parametrize(
    "piece", ["> ", "- ", "*a ", "[", "[a](", "`a``", "|-", "|-\n", "http://."]
)
def test_a_model_in_a_loop_nests_and_expands_within_bounds(render, piece):
    text = piece * 20_000 + "x" + " a*" * 20_000
    html = render(text)
    assert "x" in html and len(html) < 30 * len(text)
    assert not re.search("(<(blockquote|ul|li)>){30}|(</em>.{0,3}){30}", html)


def test_streaming_gauges_stop_and_the_next_turn(visit, scripted):
    page = visit(scripted)
    with scripted.script(ENDLESS):
        send(page, "Think on.")
        expect(page.locator("summary")).to_have_text("Thinking…")
        expect(page.locator(".rates")).to_have_text(re.compile(r"^[\d.,]+ tok/s · [\d,]+ tokens"))
        expect(page.locator(".rates")).not_to_have_text(page.locator(".rates").inner_text())
        expect(page.locator("#cache")).to_have_text(re.compile(r"KV cache (?!0\.0%)"))
        expect(page.locator("#context")).to_have_text(re.compile(r"Context [1-9].* / 131,072"))
        keep_picture(page, "streaming")
        aborted = scripted.metrics().get(("request_success_total", "abort"), 0)
        page.get_by_role("button", name="Stop").click()
    expect(page.locator(".rates")).to_contain_text("stopped")
    scripted.until(lambda now: now[("request_success_total", "abort")] == aborted + 1)

    assert len(converse(page, scripted, "Done.")["messages"]) == 3
    expect(page.locator(".answer").last).to_have_text("Done.")

    page.get_by_role("button", name="New chat").click()
    question = "A question that is longer than a page of the cache. " * 3
    assert len(converse(page, scripted, "One.", question)["messages"]) == 1
    history = converse(page, scripted, "Two.", "More")["messages"]
    assert [message["content"] for message in history] == [question, "One.", "More"]
    expect(page.locator(".answer")).to_have_text(["One.", "Two."])
    expect(page.locator(".rates").last).to_contain_text(re.compile(r"prompt [5-9]\d% cached"))
    expect(page.locator("#cache")).to_have_text("KV cache 0.0%")


def test_a_key_is_asked_for_and_failures_are_shown(visit, start_server, hybrid_server):
    server = start_server("--api-key", "sésame", "--max-model-len", 200, scripted=True)
    locked = server.get("/")
    assert (locked.status_code, locked.text) == (401, hybrid_server.get("/").text)
    page = visit(server, viewport={"width": 360, "height": 640})
    alert = page.get_by_role("alert")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(alert).to_contain_text("does not accept that key")
    keep_picture(page, "locked")
    page.get_by_label("API key").fill("sésame")
    page.keyboard.press("Enter")
    converse(page, server, "Open.")
    expect(page.locator(".answer")).to_have_text("Open.")
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie") == "0"

    send(page, "long " * 100)
    expect(alert).to_contain_text("200")
    expect(page.get_by_label("Message")).to_have_value("long " * 100)
    expect(page.locator("section")).to_have_count(1)
    keep_picture(page, "refused")

    with server.script([DEVICE_FAILURE]):
        send(page, "Again")
        expect(alert).to_contain_text("the device has failed")


def test_a_broken_connection_keeps_what_was_said(visit, start_server):
    server = start_server(scripted=True)
    page = visit(server)
    with server.script("</think>\n\n" + ENDLESS):
        send(page, "Talk on.")
        expect(page.locator(".answer")).to_contain_text("word")
        server.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("before the reply was complete")
    expect(page.locator(".answer")).to_contain_text("word")


def test_a_real_model(visit, smollm2_server):
    page = visit(smollm2_server)
    send(page, "What is the capital of France?")
    expect(page.locator(".answer")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator(".reasoning")).to_be_hidden()
