"""The console in Chromium, on one browser and one server. Each test has its own keys."""

import asyncio
import csv
import os
import re
import shutil
from decimal import Decimal
from uuid import uuid4

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect
from server.shop import ADMIN, EXACT_AMOUNT, mounted, serving
from support.running import wait_until

from delta_agents import Budget
from delta_agents.server import serve, tokens

# Starting Chromium is most of the cost, so these tests share one, and with it their event loop.
pytestmark = pytest.mark.asyncio(loop_scope="module")
BROWSER_TIMEOUT_MS = 120_000
PHONE = {"width": 360, "height": 740}
DESKTOP = {"width": 1280, "height": 720}
expect.set_options(timeout=BROWSER_TIMEOUT_MS)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "install chromium to test the console"
        )
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(
            executable_path=chromium, timeout=BROWSER_TIMEOUT_MS
        ) as browser,
    ):
        yield browser


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_site():
    async with serving() as site:
        yield site


@pytest_asyncio.fixture(loop_scope="module")
async def site(shared_site):
    yield shared_site
    shared_site.world.refunds.clear()
    delta = shared_site.delta
    for status in ("blocked", "running"):
        while tasks := await delta.tasks(status=status, roots_only=True):
            await delta.abort(tasks[0].id)
    for call in await delta.unresolved():
        await delta.resolve(call.id, happened=True)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_page(browser):
    async with await browser.new_context(reduced_motion="reduce") as context:
        context.set_default_timeout(BROWSER_TIMEOUT_MS)
        page, faults = await context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page, faults


@pytest_asyncio.fixture(loop_scope="module")
async def page(shared_page, site):
    """A page at a phone's width. A script error or a violation of the CSP fails the test."""
    page, faults = shared_page
    faults.clear()
    await page.set_viewport_size(PHONE)
    yield page
    assert faults == []


@pytest.fixture
def key():
    return f"customer-{uuid4().hex[:8]}"


async def open_page(page, site, path):
    """Open `path` as the admin, and check that it needs no horizontal scrolling."""
    await page.goto("about:blank")  # An open page reloads when its session is replaced.
    await page.request.post(f"{site.address}/login", form={"token": ADMIN}, max_redirects=0)
    await page.goto(site.address + path)
    await assert_fits_viewport(page)


async def assert_fits_viewport(page):
    width = await page.evaluate("() => document.documentElement.scrollWidth")
    assert width == page.viewport_size["width"], page.url


async def follow_link(page, address, path="/"):
    await page.goto("about:blank")
    await page.context.clear_cookies()
    await page.goto(f"{address}{path}#token={ADMIN}")
    await expect(page.locator("html[data-live]")).to_be_attached()


async def submit_goal(page, goal, agent):
    await page.get_by_role("link", name="Send a goal").click()
    await page.get_by_role("textbox", name="Goal").fill(goal)
    await page.get_by_role("combobox", name="Agent").select_option(agent)
    await page.get_by_role("button", name="Send").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(goal)


def status_of(page):
    return page.locator(".facts .status")


async def test_a_person_signs_in_sends_watches_edits_approves_and_aborts(site, page):
    await page.set_viewport_size(DESKTOP)
    await page.context.clear_cookies()
    await page.goto(site.address)
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("not valid")
    await page.get_by_label("Token").fill(await site.secret("admin", "desk"))
    await page.keyboard.press("Enter")

    ahead = await site.holding()  # So the delegation starts only once the page is open.
    await submit_goal(page, "delegate refund ORD-42", "triage")
    await expect(page.locator("#timeline")).to_contain_text("Delegated to billing")
    await expect(page.locator(".node")).to_have_count(1)
    await site.delta.abort(ahead)
    await expect(page.locator(".tree ul .node")).to_contain_text("refund ORD-42")
    await expect(status_of(page)).to_have_text("blocked")

    await page.get_by_label("amount").fill('"lots"')
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator(".notice.bad")).to_contain_text("still pending")
    await page.get_by_label("amount").fill("60.10")
    await page.locator(".node summary").last.click()
    await site.send("wire rent", key="other")
    await expect(page.get_by_role("link", name="Unknown outcomes")).to_contain_text("1")
    await expect(page.locator(".node details[open]")).to_have_count(1)  # Updates undo nothing.
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator("#answer")).to_contain_text("Refunded 60.10 for ORD-42.")
    await expect(page.locator("#timeline")).to_contain_text("Approved by desk")
    await expect(page.locator("#timeline")).to_contain_text("Edited to")
    assert site.world.refunds == [("ORD-42", Decimal("60.1"))]

    await submit_goal(page, "delegate hold", "triage")
    await page.get_by_role("button", name="Pause").click()
    await page.get_by_role("button", name="Resume").click()
    await expect(page.locator(".tree .status")).to_have_text(["running", "running"])
    await page.get_by_role("button", name="Abort").click()
    await expect(page.locator(".tree .status")).to_have_text(["aborted", "aborted"])

    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("button", name="Sign in")).to_be_visible()


async def test_a_call_is_rejected_by_keyboard_alone_and_hostile_text_is_only_shown(site, page):
    hostile = "</textarea><img src=x onerror=alert(1)><hx-partial id=main>"
    await follow_link(page, site.address, "/approvals")
    assert page.url == f"{site.address}/approvals"
    blocked = await site.send(f"refund {hostile}")
    await expect(page.get_by_label("order")).to_have_value(hostile)
    await expect(page.locator("#main img")).to_have_count(0)
    for key in ("Tab", "Enter", *["Tab"] * 6):  # Skip to the content, and on to the reason.
        await page.keyboard.press(key)
    await page.keyboard.type("Not ours")
    await site.send("refund ORD-2", key="other")
    await expect(page.locator(".question")).to_have_count(2)  # The focus must survive this.
    await page.keyboard.press("Enter")
    await expect(page.locator(".question")).to_have_count(1)
    assert "Not ours" in (await site.delta.wait(blocked)).output


async def test_a_card_that_slides_under_the_pointer_takes_no_click(site, page):
    for key in "ab":
        await site.send("refund ORD-1", key=key)
    await follow_link(page, site.address, "/approvals")
    await page.evaluate(
        """() => document.addEventListener("htmx:after:settle", () => {
            const cards = document.querySelectorAll(".question");
            if (cards.length === 1) window.took ??= getComputedStyle(cards[0]).pointerEvents;
        })"""
    )
    await page.get_by_role("button", name="Approve").first.click()
    assert await wait_until(lambda: page.evaluate("() => window.took")) == "none"
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_text("Nothing to approve")).to_be_visible()


async def test_every_page_fits_a_phone_and_the_theme_is_remembered(site, page):
    long = "Unbroken" * 30
    await site.send(f"wire {long}", key=long)
    blocked = await site.send(f"delegate refund {long}", "triage")
    await site.delta.message(long, to="triage")
    await site.secret("viewer", long, key=long)
    await follow_link(page, site.address)
    await page.get_by_role("button", name=re.compile("light and dark")).click()
    links = await page.get_by_role("navigation", name="Pages").get_by_role("link").all()
    paths = [await link.get_attribute("href") for link in links]
    assert len(paths) == 11
    for path in (*paths, f"/tasks/{blocked.task_id}"):
        await page.goto(site.address + path)
        assert await page.evaluate("() => document.documentElement.scrollWidth") == 360, path
        await expect(page.locator("body")).to_have_css("background-color", "rgb(12, 14, 22)")


async def test_the_console_works_under_a_prefix_in_somebodys_app(page):
    missing = []
    page.on("response", lambda got: got.status == 404 and missing.append(got.url))
    async with mounted("/ops/agents") as (address, delta):
        await follow_link(page, address, "/ops/agents/")
        await submit_goal(page, "wire rent", "billing")
        await page.get_by_label("Its result").fill("receipt 7")
        await page.get_by_role("button", name="It happened").click()
        await expect(page.locator("#answer")).to_contain_text("receipt 7")
        assert page.url == f"{address}/ops/agents/tasks/{(await delta.tasks())[0].id}"
        await page.goto("about:blank")
    assert missing == []


async def test_enter_in_an_argument_adds_no_newline_and_only_a_real_edit_is_shown(site, page, key):
    blocked = await site.send("refund-exact ORD-7", key=key)
    await open_page(page, site, f"/tasks/{blocked.task_id}")
    await page.get_by_label("order").press("End")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("order")).to_have_value("ORD-7")
    await page.get_by_label("order").fill("ORD-7 \n")  # As pasted from a spreadsheet.
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator("#timeline")).to_contain_text("Completed")
    assert site.world.refunds == [("ORD-7", Decimal(EXACT_AMOUNT))]
    await expect(page.locator("#timeline")).not_to_contain_text("Edited to")


async def test_a_stopped_server_shows_a_notice_until_the_page_reconnects(site, page, key):
    async with serving() as own_site:
        await open_page(page, own_site, "/")
        await expect(page.locator("html[data-live]")).to_be_attached()
        await own_site.stop()
        await expect(page.get_by_role("alert")).to_contain_text("Connection lost")
        await own_site.send("Sent during the outage", key=key)
        port = int(own_site.address.rpartition(":")[2])
        own_site.server = asyncio.create_task(serve(own_site.delta, port=port, token=ADMIN))
        await expect(page.get_by_text("Sent during the outage")).to_be_visible()
        await expect(page.get_by_text("Connection lost")).to_be_hidden()


async def test_deciding_the_last_approval_of_page_two_shows_the_remaining_ones(site, page, key):
    for index in range(21):
        await site.send("refund ORD-1", key=f"{key}-{index}")
    await open_page(page, site, "/approvals")
    await page.get_by_role("link", name="Next page").click()
    await expect(page.locator(".question")).to_have_count(1)
    await page.get_by_role("button", name="Approve").dblclick()
    await expect(page.locator(".question")).to_have_count(20)
    assert len(await site.delta.approvals()) == 20


async def test_a_failure_is_in_plain_words_and_links_to_its_retry(site, page, key):
    failed = await site.send("Hello", key=key, budget=Budget(tokens=1))
    await open_page(page, site, f"/tasks/{failed.task_id}")
    await expect(page.locator("#main .banner b")).to_have_text("Ran out of budget budget_exhausted")
    await expect(page.get_by_role("button", name="Retry")).to_be_visible()
    retry = await site.delta.retry(failed.task_id, budget=Budget(tokens=9000))
    await expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    await page.get_by_role("link", name="Open the retry").click()
    await expect(page).to_have_url(f"{site.address}/tasks/{retry.task_id}")


async def test_a_failed_subtask_shows_with_its_reason(site, page, key):
    result = await site.send("delegate fail now", "triage", key=key)
    assert result.status == "completed"
    await open_page(page, site, f"/tasks/{result.task_id}")
    await expect(page.locator(".subtask-failure")).to_contain_text("A subtask of billing failed")
    await expect(page.locator(".tree ul .banner")).to_contain_text("The key is not valid")


async def test_all_of_a_long_goal_result_and_answer_can_be_read(site, page, key):
    text = "word " * 1000 + "THE-END"
    result = await site.send(f"report {text}", key=key, budget=Budget(tokens=500_000))
    await open_page(page, site, f"/tasks/{result.task_id}")
    await page.locator("#goal summary").click()
    await expect(page.locator("#goal details .text")).to_have_text(
        f"report {text}", use_inner_text=True
    )
    await page.locator(".node > details > summary").click()
    await page.locator(".node").get_by_role("link", name="Show all").click()
    await page.locator(".node > details > summary").click()
    await expect(page.locator(".node").get_by_text("END-OF-REPORT")).to_be_visible()
    answer = " ".join(result.output.split())
    await expect(page.locator("#answer .text")).to_have_text(answer, use_inner_text=True)


async def test_mail_goes_to_the_shown_key_and_a_double_click_unsends_one(site, page, key):
    await open_page(page, site, "/mail?agent=triage&key=previous&box=operator")
    await page.get_by_label("Customer key").fill(f"{key} ")
    await page.get_by_label("Agent", exact=True).select_option("billing")
    await page.get_by_label(f"Write to billing, about {key}").fill("First")
    await page.get_by_role("button", name="Send mail").dblclick()
    await expect(page.locator(".message .text")).to_have_text(["First"])
    await site.delta.message("Second", to="billing", key=key)
    await open_page(page, site, f"/mail?agent=billing&key={key}")
    await page.get_by_role("button", name="Unsend").first.click()
    await expect(page.locator(".message .text")).to_have_text(["Second"])
    # The second click arrives late, when the next message's button is under the pointer.
    await page.wait_for_function(
        "() => !document.getAnimations().some((each) => each.effect.target.matches('.message'))"
    )
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await page.get_by_role("link", name="Operator outbox").click()
    await expect(page.locator(".message .status")).to_have_text(["unread", re.compile("unsent")])
    await expect(page.get_by_role("button", name="Unsend")).to_have_count(1)


async def test_a_receipt_says_read_only_once_a_model_accepted_the_mail(site, page, key):
    await site.delta.message("Call back", to="billing", key=key)
    assert (await site.send("fail now", key=key)).code == "model_error"
    await open_page(page, site, f"/mail?box=operator&key={key}")
    await expect(page.locator(".message .status")).to_have_text("unread")
    await site.send("Hello", key=key)
    await expect(page.locator(".message .status")).to_have_text(re.compile("^read"))


async def test_the_roster_shows_who_is_overloaded_across_keys(site, page, key):
    for index in range(3):
        await site.send("refund ORD-1", key=f"{key}-{index}")
        for _ in range(index + 1):
            await site.delta.submit("Next", agent="billing", key=f"{key}-{index}")
    await open_page(page, site, "/roster")
    await expect(page.locator("#overloads")).to_contain_text("6 queued for 3 customers")
    await page.locator("#overloads").get_by_role("link").first.click()
    await expect(page.locator("#agent-billing")).to_contain_text("Queued 3")


async def test_spend_is_exact_and_marked_by_customer_and_month_and_exports(site, page, key):
    key = f"={key}"
    await site.send("Hello", key=key)
    await site.send("drop now", key=key)
    [line] = await site.delta.spend("month", key=key)
    await open_page(page, site, f"/spend?key={key}")
    for table in ("#by-customer", "#by-month"):
        await expect(page.locator(f"{table} .amounts b")).to_have_text(str(line.money[0]))
        await expect(page.locator(f"{table} .mark")).to_have_text(
            f"Includes {line.unconfirmed_money[0]} unconfirmed"
        )
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Export CSV").click()
    text = (await (await download.value).path()).read_text("utf-8-sig")
    [row] = csv.DictReader(text.splitlines())
    assert (row["month"], row["key"]) == (line.name, f"'{key}")
    assert Decimal(row["USD"]) == line.money[0].value


async def test_a_tokens_limits_are_validated_and_shown_and_revoke_is_reachable(site, page, key):
    await open_page(page, site, "/tokens")
    await page.get_by_label("Name").fill(key)
    await page.get_by_label("Role").select_option("sender")
    await page.get_by_label("Only for customer key").fill("Unbroken" * 30)
    await page.get_by_text("Limits for a sender").click()
    await page.get_by_role("spinbutton", name="Money").fill("0.12345")
    await page.get_by_label("Allowed actions").fill("refnud")
    await page.get_by_role("button", name="Make token").click()
    await expect(page.locator(".notice.bad")).to_contain_text("billing.refund")
    await page.keyboard.press("Escape")
    await page.get_by_label("Allowed actions").fill("billing.refund")
    await page.get_by_role("button", name="Make token").click()
    row = page.get_by_role("row").filter(has_text=key)
    await expect(row.get_by_role("listitem")).to_have_text(
        ["Money per goal: 0.12345 USD", "Allowed actions: billing.refund"]
    )
    for viewport in (DESKTOP, PHONE):
        await page.set_viewport_size(viewport)
        box = await row.get_by_role("button", name="Revoke").bounding_box()
        assert box["x"] + box["width"] <= viewport["width"]
    await row.get_by_role("button", name="Revoke").click()
    await expect(row).to_contain_text("revoked")
    assert (await tokens.list(site.delta))[-1].revoked_at


async def test_a_sign_in_link_replaces_the_current_session(site, page, key):
    await open_page(page, site, "/roster")
    for path, name in ("/roster", f"{key}-same-page"), ("/spend?days=7", f"{key}-other-page"):
        await page.goto(f"{site.address}{path}#token={await site.secret('viewer', name)}")
        await expect(page.locator(".who b")).to_have_text(name)
        assert page.url == site.address + path


async def test_a_conversation_shows_its_messages_in_pages_and_the_current_turn(site, page, key):
    imported = [
        {"role": role, "content": f"{role} {index}"}
        for index in range(20)
        for role in ("user", "assistant")
    ]
    await site.delta.set_history("billing", imported, key=key)
    result = await site.send("note <b>vegan</b>", key=key)
    await open_page(page, site, f"/tasks/{result.task_id}")
    await page.get_by_role("link", name="Open the conversation").click()
    customer_messages = page.locator(".conversation .user .text")
    await expect(customer_messages.first).to_have_text("user 1")
    await expect(customer_messages.last).to_have_text("note <b>vegan</b>")
    await expect(page.locator(".conversation .tool")).to_contain_text("Result of note")
    await page.get_by_role("link", name="Show earlier messages").click()
    await expect(customer_messages).to_have_count(21)
    await site.send("refund ORD-1", key=key)
    await expect(page.locator("#current-turn")).to_contain_text("refund ORD-1")
    await assert_fits_viewport(page)


async def test_search_finds_a_task_and_its_page_links_to_what_the_model_saw(site, page, key):
    await site.send("note <b>ZX-81</b>", key=key)
    await site.send("note other", key=key)
    await open_page(page, site, "/")
    await page.get_by_label("Search").fill("zx-81")
    await page.get_by_role("button", name="Filter").click()
    await expect(page.locator("table.tasks tbody tr")).to_have_count(1)
    await page.locator("table.tasks a").click()
    await page.get_by_text("model requests").first.click()
    await page.get_by_role("link", name="What the model saw").first.click()
    await expect(page.locator("#messages")).to_contain_text("note <b>ZX-81</b>")
    await expect(page.locator("#tools")).to_contain_text("note")


async def test_an_operator_follows_pauses_retries_and_aborts_a_batch(site, page, key):
    goals = ["<b>Hello</b>", "fail now", "refund A1", "Goodbye"]
    batch = await site.delta.submit_batch(goals, agent="billing", name=key, concurrency=1)
    await batch.wait()
    await open_page(page, site, "/batches")
    await page.get_by_role("link", name=key).click()
    await expect(page.locator("#progress")).to_contain_text("2 of 4")
    await expect(page.locator("#item-0 a")).to_have_text("<b>Hello</b>")
    await assert_fits_viewport(page)
    await page.get_by_role("button", name="Pause").click()
    await expect(status_of(page)).to_have_text("paused")
    await page.get_by_role("button", name="Retry failed items").click()
    await expect(page.locator("#item-1 .status")).to_have_text("queued")
    await page.get_by_role("button", name="Abort").click()
    await expect(status_of(page)).to_have_text("aborted")
    await expect(page.locator("#progress")).to_contain_text("4 of 4")


async def test_an_admin_downloads_and_erases_the_data_of_a_key(page, site, key):
    await site.delta.send("Hello", agent="billing", key=key)
    await open_page(page, site, "/erasure")
    await page.get_by_role("textbox", name="Customer key").fill(key)
    async with page.expect_download() as download:
        await page.get_by_role("button", name="Download JSON").click()
    assert key in (await (await download.value).path()).read_text()
    await page.get_by_role("textbox", name="Key or account name").fill(key)
    await page.get_by_role("textbox", name="Type it again").fill(key)
    await page.get_by_role("button", name="Erase permanently").click()
    await expect(page.locator("#notice")).to_contain_text("Erased tasks: 1")


async def test_replay_shows_the_differences_as_text_and_runs_no_action(page, site, key):
    blocked = await site.send("refund A-7", key=key)
    await site.delta.approve(blocked.pending_approvals[0].id)
    await site.delta.wait(blocked)
    await open_page(page, site, f"/tasks/{blocked.task_id}")
    await page.get_by_role("link", name="Replay").click()
    await page.get_by_text("Results of actions, and budget").click()
    await page.get_by_label("Replaced results").fill('{"refund": "<b>Declined</b>"}')
    await page.get_by_role("button", name="Replay").click()
    await expect(page.locator("#replayed")).to_contain_text("<b>Declined</b>", timeout=20_000)
    await expect(page.locator("#recorded")).to_contain_text("Refunded 120")
    await assert_fits_viewport(page)
    assert len(site.world.refunds) == 1


async def test_evaluation_covers_the_ended_tasks_of_a_search_under_one_ceiling(page, site, key):
    blocked = await site.send("refund <b>A-7</b>", key=key)
    await site.delta.approve(blocked.pending_approvals[0].id)
    await site.delta.wait(blocked)
    await site.send("refund A-8", key=key)  # It stays blocked.
    await site.send("Hello", key=f"{key}-other")
    await open_page(page, site, f"/?key={key}")
    await page.get_by_role("link", name="Evaluate").click()
    await page.get_by_label("Other instructions").fill("Be brief.")
    await page.get_by_role("button", name="Evaluate").click()
    result = page.locator("#evaluation-result")
    await expect(result).to_contain_text("1 of 1 passed", timeout=20_000)
    await expect(result.get_by_role("link")).to_have_text("refund <b>A-7</b>")
    await expect(result.locator("td b")).to_have_text(["Passed", "Passed"])
    await page.get_by_label("Token ceiling").fill("1")
    await page.get_by_role("button", name="Evaluate").click()
    await expect(result).to_contain_text("raise the ceiling", timeout=20_000)
    await assert_fits_viewport(page)
    assert len(site.world.refunds) == 1
