"""Retakes docs/images/console.png from the demo's team. It needs Chromium on the PATH."""

import asyncio
import shutil
from pathlib import Path

from playwright.async_api import async_playwright

from delta_agents import Budget, Delta, Money
from delta_agents.cli.commands.demo.script import build_scripted_model
from delta_agents.cli.commands.demo.team import AGENTS
from delta_agents.cli.commands.demo.terminal_demo import REFUND
from delta_agents.server import serve, tokens

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "images" / "console.png"


async def capture_page(sign_in_url: str, page_url: str) -> None:
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(
            viewport={"width": 1360, "height": 800}, reduced_motion="reduce"
        )
        await page.goto(sign_in_url)
        await page.get_by_role("link", name="New goal").wait_for()
        await page.goto(page_url)
        await page.screenshot(path=OUTPUT_PATH)
        await browser.close()


async def main() -> None:
    async with Delta(AGENTS, build_scripted_model(thinking_seconds=0.4), ":memory:") as delta:
        budget = Budget(tokens=20_000, duration_ms=60_000, money=Money("0.05", "USD"))
        result = await delta.send(REFUND, agent="triage", key="customer-7", budget=budget)
        token = tokens.generate_secret()
        listening = asyncio.get_running_loop().create_future()
        async with asyncio.TaskGroup() as group:
            server = group.create_task(
                serve(delta, port=0, token=token, on_ready=listening.set_result)
            )
            address = await listening
            await capture_page(f"{address}/#token={token}", f"{address}/tasks/{result.task_id}")
            server.cancel()


if __name__ == "__main__":
    asyncio.run(main())
