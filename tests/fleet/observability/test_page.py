"""The page at `/`, in Chromium, through a proxy that puts the router under a path."""

import itertools
import re
import time
import urllib.request
from pathlib import Path

import pytest
from browser import set_screen, start_browser
from fleets import Router, make_request, wait_until
from proxy import PREFIX, Proxy

pytestmark = pytest.mark.requires("chromium")

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>&amp;"


@pytest.fixture(scope="module")
def browser():
    with start_browser() as chromium:
        yield chromium


class Page:
    def __init__(self, browser, proxy):
        self.browser, self.proxy = browser, proxy

    def open(self, status="serving", path="/"):
        self.browser.get(self.proxy.url + path)
        return self.wait_for("#status", f"^{status}$")

    def all(self, selector, value="node.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((node) => {value})"
        return self.browser.execute_script(script, selector)

    def is_shown(self, selector):
        return self.all(selector, "node.checkVisibility()") == [True]

    def wait_for(self, selector, pattern):
        def is_there():
            self.browser.execute_script("document.dispatchEvent(new Event('visibilitychange'))")
            return any(re.search(pattern, text) for text in self.all(selector))

        wait_until(is_there)
        return self

    def send(self, prompt):
        self.browser.execute_script(
            "document.getElementById('prompt').value = arguments[0]", prompt
        )
        self.browser.execute_script("document.getElementById('send').click()")
        return self

    def give_key(self, key):
        self.browser.find_element("id", "key").send_keys(key + "\n")
        return self


@pytest.fixture
def page(browser, tiny_fleet):
    set_screen(browser, 1280, 800)
    with Proxy(tiny_fleet.port) as proxy:
        yield Page(browser, proxy)
        browser.get("about:blank")
    assert all(path.startswith(PREFIX) for path, _ in proxy.calls)
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


def cluster(num_queued=0, **roles):
    """Each worker is given as what differs from an idle one."""
    blocks = {"total": 100, "free": 40, "cached": 30, "in_use": 20, "leased": 10}
    idle = {
        "address": "w:1",
        "state": "ready",
        "num_running": 0,
        "num_waiting": 0,
        "blocks": blocks,
    }
    workers = {
        f"{role}_servers": [
            {"id": f"{role}-{index:08}"} | idle | own
            for index, own in enumerate(roles.get(role, ()))
        ]
        for role in ("context", "generation", "mixed", "encoder")
    }
    state = {"is_ready": True, "num_queued": num_queued, "listing_problems": []}
    return 200, state | {"current_workers": workers, "host_staging": []}


def ended(*marks_s, **fields):
    """An entry of `/perf_metrics`, with the seconds from its arrival to each later time."""
    names = "first_scheduled_time first_token_time kv_cache_transfer_start kv_cache_transfer_end"
    start = time.time() - 20
    marks = zip([*names.split(), "last_token_time"], marks_s, strict=True)
    entry = {name: seconds and start + seconds for name, seconds in marks}
    entry |= {"request_id": "1", "arrival_time": start, "outcome": "stop"}
    return entry | {"prompt_tokens": 9, "output_tokens": 15, "cached_tokens": 0} | fields


def test_it_shows_the_fleet_and_a_prompt_s_answer_stays_text(page, tiny_fleet):
    page.proxy.extra_body = {"logits_post_processor_name": "recite"}
    page.open(path="").send(f"^{MARKUP}$").wait_for("#outcome", "Finish reason: stop")
    assert page.all("#output") == [MARKUP]
    assert page.all("img, #output *") == []
    assert page.all("#model") == ["tiny"]
    assert page.all(".worker .name") == [worker["id"] for worker in tiny_fleet.workers()]

    page.wait_for(".request.mine", f"→ {len(MARKUP) + 1}")
    phases = page.all(".request.mine .bar i", "node.className")
    assert [phase for phase in phases if phase != "queue"] == ["prefill", "transfer", "decode"]
    assert [d.startswith("M") for d in page.all(".plot .dots", "node.getAttribute('d')")] == [1] * 3


@pytest.mark.parametrize("can_abort", [True, False])
def test_a_stream_shows_as_it_comes_and_can_be_stopped(page, tiny_fleet, can_abort):
    if not can_abort:  # as when a load balancer takes the abort to another router
        page.proxy.canned["/abort_request"] = 200, {"num_aborted": 0}
    page.proxy.extra_body = {"logits_post_processor_name": "slow", "ignore_eos": True}
    page.proxy.extra_body["max_tokens"] = 4000
    page.open().send("Hello").wait_for("#output", ".").send("").wait_for("#outcome", "Stopped")
    page.wait_for(".request.mine .pill", "cancelled")
    tiny_fleet.wait_until_clean()


@pytest.fixture
def held(page, tiny_fleet, with_plugins):
    """A file that is there while a prefill is held, and lets it go on when it is removed."""
    page.proxy.extra_body = {"logits_post_processor_name": "held"}
    yield (file := Path(with_plugins["PYTHONPATH"], "held"))
    file.unlink(missing_ok=True)
    tiny_fleet.wait_until_clean()


def test_a_stop_during_the_prefill_shows_prefill_time(page, held):
    page.open().send("x" * 300)
    wait_until(held.exists)
    page.send("").wait_for("#outcome", "Stopped")
    held.unlink()
    page.wait_for(".request.mine", "→ 0cancelled")
    assert page.all(".request.mine .bar i", "node.className") == ["queue", "prefill"]


def test_a_hang_up_during_the_prefill_is_not_shown_as_queue_time(page, held, tiny_fleet):
    call = tiny_fleet.inference.Generate(make_request([7] * 77, 5, **page.proxy.extra_body))
    wait_until(held.exists)
    call.cancel()
    wait_until(lambda: 77 in [r["prompt_tokens"] for r in tiny_fleet.http("/perf_metrics")[1][-1:]])
    held.unlink()
    page.open().wait_for("details:first-of-type", "77 → 0cancelled")
    assert page.all("details:first-of-type .bar i", "node.className") == ["unknown"]


def test_a_double_click_sends_once(page):
    page.proxy.extra_body = {"logits_post_processor_name": "slow", "ignore_eos": True}
    page.proxy.extra_body["max_tokens"] = 10
    (box,) = page.open().all("#send", "node.getBoundingClientRect()")
    for count, kind in itertools.product((1, 2), ("mousePressed", "mouseReleased")):
        click = {"x": box["right"] - 9, "y": box["y"] + 9, "button": "left", "clickCount": count}
        page.browser.execute_cdp_cmd("Input.dispatchMouseEvent", click | {"type": kind})
    page.wait_for("#outcome", "^10 tokens.*Finish reason: length")
    posts = [path for path, headers in page.proxy.calls if "content-type" in headers]
    assert posts == [f"{PREFIX}/v1/chat/completions"]


@pytest.mark.parametrize("screen", [(1280, 800), (1280, 640), (360, 640)])
def test_the_error_of_a_prompt_that_is_too_long_is_in_view(page, screen):
    set_screen(page.browser, *screen)
    page.open().all("#send", "node.scrollIntoView({ block: 'end' })")
    page.send("x" * 5000).wait_for("#outcome.bad", "the limit is")
    box = "node.getBoundingClientRect()"
    assert page.all("#outcome", f"{box}.top >= 0 && {box}.bottom <= innerHeight") == [True]


def test_with_no_chat_template_it_asks_for_a_completion(page):
    refusal = {"message": "messages cannot be used: the model has no chat template."}
    page.proxy.canned["/v1/chat/completions"] = 400, {"error": refusal}
    page.proxy.extra_body = {"logits_post_processor_name": "recite"}
    page.open().send("^plain$").wait_for("#outcome", "Finish reason: stop")
    assert page.all("#output") == ["plain"]

    page.proxy.extra_body = {"top_p": 7}
    page.send("x").wait_for("#outcome.bad", "top_p must be")


def test_a_request_s_times_become_its_bar_and_the_plots(page):
    page.proxy.canned["/perf_metrics"] = 200, (requests := [])
    page.open().wait_for("#requests", "No requests yet")
    requests.append(ended(1, 3, 3.5, 5, 10, context_server=MARKUP))
    page.wait_for("details p", "queue 1.5 s, prefill 2 s, transfer 1.5 s, decode 5 s")
    widths = page.all(".request .bar i", "Math.round(parseFloat(node.style.width))")
    assert widths == [10, 20, 5, 15, 50]
    assert page.all(".plot b")[::2] == ["3 s", "500 ms", "10 s"]
    assert MARKUP in page.all("details p")[0]


def test_a_short_request_beside_a_long_one_shows_its_own_phases(page):
    long, short = ended(1, 3, 3.5, 5, 10), ended(0.0001, 0.004, 0.0041, 0.0042, 0.012)
    one_token = ended(0.001, 0.005, None, None, 0.0051, output_tokens=1)
    page.proxy.canned["/perf_metrics"] = 200, [long, short, one_token]
    page.open()

    def widths(row):
        pieces = f"details:nth-of-type({row}) .bar i:not(.queue)"
        return dict(page.all(pieces, "[node.className, node.getBoundingClientRect().width]"))

    assert list(widths(1)) == ["prefill"]
    assert widths(2)["decode"] > widths(2)["prefill"] > widths(2)["transfer"] >= 1


def test_a_failed_request_shows_its_error_and_its_tenant_as_text(page):
    failed = ended(1, None, None, None, 2, outcome="error", error=MARKUP * 4, tenant="t" * 64)
    page.proxy.canned["/perf_metrics"] = 200, [ended(1, 3, 3.5, 5, 10, tenant="search"), failed]
    set_screen(page.browser, 360, 740)
    assert page.open().all("summary .reason") == [MARKUP * 4]
    assert page.is_shown(".reason")
    assert page.all("summary .tenant") == ["t" * 64, "search"]
    assert page.all("html", "node.scrollWidth <= node.clientWidth") == [True]


@pytest.mark.parametrize(
    ("num_waiting", "is_ready", "verdict"),
    [(9, True, "is the bottleneck"), (0, True, "is out of service"), (0, False, "Not serving")],
)
def test_every_verdict_names_a_worker_that_is_down(page, num_waiting, is_ready, verdict):
    busy, dead = {"num_running": 1, "num_waiting": num_waiting}, {"state": "down"}
    _, info = page.proxy.canned["/cluster_info"] = cluster(context=[busy, dead], generation=[{}])
    info |= {"is_ready": is_ready, "problem": "It cannot."}
    page.open("serving" if is_ready else "not serving")
    assert page.all("#verdict b")[0].endswith(f"{verdict}. context-00000001 is down.")


@pytest.mark.parametrize(
    ("num_queued", "context", "generation", "bottleneck"),
    [
        (0, (0, 1), (9, 0), []),  # that one is in the context server's step
        (0, (1, 6), (2, 0), ["Context"]),
        (20, (1, 14), (1, 0), ["Context"]),  # the decoder's places are held by those in prefill
        (20, (1, 2), (13, 0), ["Generation"]),
    ],
)
def test_it_names_the_fleet_that_requests_wait_for(
    page, num_queued, context, generation, bottleneck
):
    def fleet(load):
        return [{"num_running": load[0], "num_waiting": load[1]}]

    info = cluster(num_queued, context=fleet(context), generation=fleet(generation))
    page.proxy.canned["/cluster_info"] = info
    assert page.open().all(".bottleneck h2") == bottleneck


def test_64_workers_fit_a_phone_with_those_in_trouble_first(page):
    states = ["draining", "paused", "sleeping", "down"]
    troubled = [{"state": state} for state in states]
    troubled[-1] |= {"id": None, "problem": MARKUP * 3}
    page.proxy.canned["/cluster_info"] = cluster(context=[{}] * 16, generation=[{}] * 44 + troubled)
    set_screen(page.browser, 360, 740, "dark")
    assert len(page.open().all(".worker")) == 64
    assert page.all(".generation .worker .pill")[:5] == ["down", *states[:3], "ready"]
    assert page.all(".problem") == [MARKUP * 3]
    assert page.all("html", "node.scrollWidth <= node.clientWidth") == [True]
    assert "4 workers are out of service" in page.all("#verdict")[0]


def test_gpus_that_stage_through_the_host_get_a_banner_until_that_is_fixed(page):
    _, info = page.proxy.canned["/cluster_info"] = cluster(context=[{}], generation=[{}])
    pairs = [{"owner": f"c{index}", "reader": "g"} for index in range(5)]
    info["host_staging"] = [{"cause": MARKUP, "mend": "Mend it.", "pairs": pairs}]
    assert page.open().all("#staging p") == [
        f"KV between GPUs is staged through the host, because {MARKUP}. Mend it. "
        "Pairs: c0 → g, c1 → g, c2 → g and 2 more."
    ]
    assert page.is_shown("#staging")
    info["host_staging"] = []
    wait_until(lambda: not page.is_shown("#staging"))


def test_it_outlasts_its_router_and_rests_while_hidden(page):
    page.open().proxy.is_cut_off = True
    assert page.wait_for("#status", "unreachable").is_shown("#outage")
    page.proxy.is_cut_off = False
    wait_until(lambda: page.all("#status") == ["serving"])  # by its own timer
    assert not page.is_shown("#outage")

    page.browser.minimize_window()
    wait_until(lambda: page.all("html", "document.hidden") == [True])
    time.sleep(0.2)
    num_calls = len(page.proxy.calls)
    time.sleep(1.2)
    assert len(page.proxy.calls) == num_calls
    page.browser.maximize_window()
    wait_until(lambda: len(page.proxy.calls) > num_calls)


def test_no_word_of_an_outage_is_left_once_the_router_is_back(page):
    page.open().proxy.is_cut_off = True
    page.send("Hello").wait_for("#outcome.bad", "cannot be reached")
    page.wait_for("#outage", "does not answer").proxy.is_cut_off = False
    page.wait_for("#status", "^serving$")
    assert page.all("#outage, #outcome") == ["", ""]


def test_it_asks_for_a_key_and_sends_it_only_as_a_header(page, oracle):
    keys = {"SPLITSERVE_API_KEY": "api-5ecret", "SPLITSERVE_ADMIN_KEY": "admin-5ecret"}
    with Router("router", "--mixed", oracle.address, env=keys) as router:
        page.proxy.port = router.wait_for_log("is ready").port
        page.open("locked")
        assert page.is_shown("#key") and not page.is_shown("main")
        page.give_key("wrong").wait_for("#key-reason", "refused")
        page.give_key("admin-5ecret").wait_for(".worker", oracle.info.id)
        assert not page.is_shown("#key")
        page.send("Hello").wait_for("#key-reason", "takes the API key").give_key("api-5ecret")
        page.send("Hello").wait_for("#outcome", "Finish reason")
        assert page.all("html", "localStorage.length + sessionStorage.length") == [0]
        assert "5ecret" not in page.browser.page_source + page.browser.current_url
        page.browser.get("about:blank")
    for path, headers in page.proxy.calls:
        others = [value for name, value in headers.items() if name.lower() != "authorization"]
        assert "5ecret" not in path + str(others)


def test_its_policy_allows_no_other_host(tiny_fleet):
    with urllib.request.urlopen(tiny_fleet.url) as response:
        policy = response.headers["content-security-policy"]
    sources = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert sources["default-src"] == "'none'"
    assert re.fullmatch(r"('(none|self|script|sha256-[\w+/=]+)'|data:)+", "".join(sources.values()))
