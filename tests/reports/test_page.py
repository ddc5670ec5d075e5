import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from attnbench.printable import printable


def in_a_browser(page, script, tmp_path):
    """What the expression gives once the page has loaded."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    probe = f"<script>document.title = encodeURIComponent(JSON.stringify({script}))</script></body>"
    (tmp_path / "probed.html").write_text(page.read_text().replace("</body>", probe))
    options = "--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}/profile"
    dom = subprocess.run([browser, *options, "--dump-dom", tmp_path / "probed.html"], capture_output=True, timeout=120)
    return json.loads(unquote(re.search("<title>(.*?)</title>", dom.stdout.decode())[1]))


def test_the_page_is_whole_and_names_stay_text(command, oddly_named, odd_names, tmp_path):
    page = tmp_path / "page.html"
    assert command("report", oddly_named, "-o", page)[0] == 0
    text = page.read_text()
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', text))
    assert not re.search("<(b|i|img src=x)>", text)
    cells = "[...document.querySelectorAll('td.mask')].map(cell => cell.textContent)"
    masks, marked = in_a_browser(page, f"[{cells}, document.querySelectorAll('b, i').length]", tmp_path)
    assert (set(masks), marked) == (set(map(printable, odd_names)), 0)


def test_the_page_sorts_and_filters_ten_thousand_results(command, saved, result, tmp_path):
    costs = {"peak_bytes": 2_500_000, "first_call_s": 1e-9, "plan_s": 0.04, "cosine": 0.999, "noisy": True}
    results = [result(f"m{i // 4}", f"k{i % 4}", 1 + i * 7919 % 10_000, **costs) for i in range(10_000)]
    page = tmp_path / "page.html"
    assert command("report", saved(results), "-o", page)[0] == 0
    script = """(() => {
        const times = () => [...document.querySelectorAll('td.time')].map(cell => cell.textContent);
        const sort = () => (document.querySelector('th.time button').click(), times().slice(0, 2));
        const found = [times().length, sort(), sort(), (next.click(), times()[0])];
        filter.value = 'M2499 k3'; filter.oninput();
        const row = [...document.querySelector('#results tbody tr').cells].map(cell => cell.textContent);
        const shown = Object.fromEntries([...head.cells].map((title, at) => [title.textContent, row[at]]));
        return [...found, times(), ['status', 'set-up ms', 'peak MB', '1-cos'].map(title => shown[title])];
    })()"""
    *found, costs = in_a_browser(page, script, tmp_path)
    assert found == [100, ["1.00", "2.00"], ["10,000", "9,999"], "9,900", ["2,082"]]
    assert costs == ["noisy", "40.0", "2.50", "1.0e-3"]
