"""A report, open in headless Chromium."""

import contextlib
import shutil

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


class OpenReport:
    """`problems` has every error of the page, and every request but the one for the file."""

    def __init__(self, browser, path, **options):
        self.problems, address = [], path.as_uri()
        self.page = page = browser.new_page(viewport={"width": 1280, "height": 800}, **options)
        page.set_default_timeout(60_000)
        page.on("pageerror", self.problems.append)
        page.on("console", lambda line: line.type == "error" and self.problems.append(line.text))
        own = (address, "data:", "blob:")
        page.on("request", lambda one: one.url.startswith(own) or self.problems.append(one.url))
        page.goto(address)
        self.settle()

    def settle(self):
        """Waits until all that is in view has been drawn."""
        self.page.evaluate("""async () => {
            for (let calm = 0; calm < 3; calm = isDrawing ? 0 : calm + 1)
                await new Promise(requestAnimationFrame);
        }""")

    def card(self, section, title):
        heading = self.page.get_by_role("heading", name=title, exact=True)
        card = self.page.locator(f"#{section} .card").filter(has=heading)
        card.evaluate("card => card.scrollIntoView()")
        self.settle()
        return card

    def traces(self, section, title, plot=0):
        return self.card(section, title).locator(".plot").nth(plot).evaluate("plot => plot.data")

    def line(self, title, name, section="curves"):
        [trace] = [trace for trace in self.traces(section, title) if trace["name"] == name]
        return dict(zip(trace["x"], trace["y"], strict=True))

    def text(self, selector):
        self.page.locator(selector).evaluate("element => element.scrollIntoView()")
        self.settle()
        return self.page.locator(selector).inner_text()
