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
    """`problems` has every error of the page, and every request but those for its own file."""

    def __init__(self, browser, path, **options):
        self.problems = []
        self.page = page = browser.new_page(viewport={"width": 1280, "height": 800}, **options)
        page.set_default_timeout(60_000)
        page.on("pageerror", self.problems.append)
        page.on("console", lambda line: line.type == "error" and self.problems.append(line.text))
        own = (path.as_uri(), "data:", "blob:")
        page.on("request", lambda one: one.url.startswith(own) or self.problems.append(one.url))
        page.goto(path.as_uri())
        self.settle()

    def settle(self):
        """Waits until all that is in view has been drawn."""
        self.page.evaluate("""async () => {
            for (let calm = 0; calm < 3; calm = isDrawing ? 0 : calm + 1)
                await new Promise(requestAnimationFrame);
        }""")

    def text(self, selector):
        self.page.locator(selector).evaluate("element => element.scrollIntoView()")
        self.settle()
        return self.page.locator(selector).inner_text()

    def card(self, section, title):
        heading = self.page.get_by_role("heading", name=title, exact=True)
        card = self.page.locator(f"#{section} .card").filter(has=heading)
        if not card.count():
            self.text(f"#{section}")  # some cards are made only when they come into view
        card.evaluate("card => card.scrollIntoView()")
        self.settle()
        return card

    def chart(self, section, title, nth=0):
        card = self.card(section, title)
        return Chart(self, card, card.locator(".plot").nth(nth))

    def line(self, title, name, section="curves"):
        return self.chart(section, title).line(name)

    def toggle(self, name):
        """Clicks a run's name in the legend."""
        self.page.locator("#legend").get_by_role("button", name=name).click()
        self.settle()


class Chart:
    def __init__(self, report, card, plot):
        self._report = report
        self._mouse = report.page.mouse
        self.card = card
        self.plot = plot

    def traces(self):
        self._report.settle()
        return self.plot.evaluate("plot => JSON.parse(JSON.stringify(plot.data))")

    def names(self):
        return [trace.get("name") for trace in self.traces()]

    def line(self, name):
        [trace] = [trace for trace in self.traces() if trace.get("name") == name]
        return dict(zip(trace["x"], trace["y"], strict=True))

    def layout(self, path):
        self._report.settle()
        return self.plot.evaluate(f"plot => plot.layout.{path}")

    def _pixel(self, x, y, axis="yaxis"):
        """Where a point is on the screen. With no `y`, it is half way up."""
        return self.plot.evaluate(
            """(plot, [x, y, name]) => {
                const box = plot.getBoundingClientRect();
                const { xaxis, [name]: yaxis } = plot._fullLayout;
                const down = y === null ? yaxis._length / 2 : yaxis.d2p(y);
                return [box.left + xaxis._offset + xaxis.d2p(x), box.top + yaxis._offset + down];
            }""",
            [x, y, axis],
        )

    def hover(self, x, y, axis="yaxis"):
        """The text that the pointer brings up there."""
        self._report.settle()
        self._mouse.move(0, 0)
        tip = self._report.page.locator("#tip")
        tip.wait_for(state="hidden")
        self._mouse.move(*self._pixel(x, y, axis))
        tip.wait_for(timeout=20_000)
        return tip.inner_text()

    def zoom(self, first, last):
        self._mouse.move(*self._pixel(first, None))
        self._mouse.down()
        self._mouse.move(*self._pixel(last, None), steps=3)
        self._mouse.up()
        self.card.get_by_label("Zoom out").wait_for()
        self._report.settle()

    def double_click(self):
        """Plotly counts clicks by the clock, so it gets a stopped one, long after the last drag."""
        self.plot.evaluate("""() => {
            const later = Date.now() + 10_000;
            window.getTime = Date.prototype.getTime;
            Date.prototype.getTime = () => later;
        }""")
        self.plot.locator(".nsewdrag").first.dblclick(force=True)
        self.plot.evaluate("plot => { Date.prototype.getTime = getTime; plot._mouseDownTime = 0; }")
        self._report.settle()
