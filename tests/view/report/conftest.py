import pytest

from distlog.view.main import main
from tests.support.browser import CHROMIUM, OpenReport, chromium


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def open_report(browser):
    """Opens a file. Any error in the page, or any request, fails the test."""
    opened = []

    def open_file(path, **options):
        opened.append(OpenReport(browser, path, **options))
        return opened[-1]

    yield open_file
    for report in opened:
        report.page.close()
    assert [problem for report in opened for problem in report.problems] == []


@pytest.fixture
def report_of(open_report, tmp_path):
    def write_and_open(*arguments, **options):
        assert main(["report", *map(str, arguments), "--out", str(tmp_path / "report.html")]) == 0
        return open_report(tmp_path / "report.html", **options)

    return write_and_open
