"""A real JupyterLab, started as `make lab` starts it, on a copy of the chapters."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from book.helpers.page import WIDGET
from book.tools.contents import ROOT, chapter_sources
from book.tools.lab import options

PATIENCE = 180_000  # milliseconds
FAULTS = (
    "[data-mime-type='application/vnd.jupyter.error'],"
    " [data-mime-type='application/vnd.jupyter.stderr'], mjx-merror"
)
PROSE = """notebook => {
  const parts = notebook.querySelectorAll(".jp-RenderedMarkdown, .jp-RenderedHTML");
  const copies = [...parts].map(part => part.cloneNode(true));
  for (const copy of copies) {
    copy.querySelectorAll("pre, code, mjx-container").forEach(e => e.remove());
  }
  return copies.map(copy => copy.textContent).join(" ");
}"""
RAW_MARKUP = r"\{cite|\\[a-zA-Z(\[]|\$\S|\]\(|<\w|\*\*"


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE / 1000
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    shutil.copy(ROOT / "_toc.yml", folder)
    shutil.copytree(ROOT / "book/manual", folder / "book/manual")
    (folder / "notebooks").mkdir()
    for source in chapter_sources():
        shutil.copy(source.with_suffix(".ipynb"), folder / "notebooks")
        shutil.copy(source, folder / "notebooks")
    return folder


@pytest.fixture(scope="module")
def address(root, tmp_path_factory):
    """With a home of its own, Lab trusts no notebook and remembers no tab."""
    home = tmp_path_factory.mktemp("home")
    places = {f"JUPYTER_{x}_DIR": str(home) for x in ("CONFIG", "DATA", "RUNTIME")}
    local = ["--ip=127.0.0.1", "--port=0", "--no-browser", "--allow-root"]
    command = [sys.executable, "-m", "jupyterlab", *options(root), *local]
    with subprocess.Popen(command, env=os.environ | places) as server:
        try:
            [file] = wait_for(lambda: [*home.glob("jpserver-*.json")])
            started = json.loads(wait_for(file.read_text))
            yield f"{started['url']}?token={started['token']}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def page(browser, address):
    """One tab for both tests, so that Lab's scripts are fetched and compiled once."""
    page = browser.new_page(viewport={"width": 1280, "height": 1200})
    page.set_default_timeout(PATIENCE)
    faults = []
    page.on("pageerror", lambda error: faults.append(str(error)))
    yield page
    page.close()
    assert faults == []


def check_reading(notebook):
    """No error, no raw markup, and every picture with its description."""
    expect(notebook.get_by_role("heading", name="Exercises")).to_be_visible(
        timeout=PATIENCE
    )
    wait_for(lambda: not re.search(RAW_MARKUP, notebook.evaluate(PROSE)))
    assert notebook.locator(FAULTS).count() == 0
    assert "JavaScript Error" not in notebook.inner_text()
    pictures = notebook.locator(".jp-OutputArea img")
    assert pictures.count()
    for alt, width in pictures.evaluate_all("a => a.map(i => [i.alt, i.naturalWidth])"):
        assert width and len(alt.split()) > 5


def check_saving(page, notebook, source):
    before = source.read_bytes()
    notebook.locator(".jp-Placeholder-content").first.click()  # a reader opens a cell
    saved_at = source.stat().st_mtime_ns
    page.keyboard.press("ControlOrMeta+s")
    wait_for(lambda: source.stat().st_mtime_ns != saved_at)
    expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
    assert source.read_bytes() == before
    saved = source.with_suffix(".ipynb").read_text(encoding="utf-8")
    assert "ipykernel" in saved and WIDGET not in saved  # Lab's file, and no dead view


def check_a_busy_and_a_restarted_kernel(page, notebook):
    notebook.locator("h1").click()
    page.keyboard.press("a")  # a new cell, which keeps the kernel until it is answered
    editor = notebook.locator(".jp-CodeCell .cm-content").first
    expect(editor).to_have_text("")
    editor.fill("input()")
    editor.press("Control+Enter")
    question = notebook.locator(".jp-Stdin-input")
    question.wait_for()
    view = notebook.locator(".solomon-view")
    view.locator("textarea").fill("And the LORD spake unto")
    expect(view.get_by_text("The kernel is busy")).to_be_visible(timeout=PATIENCE)
    expect(view.locator(".written")).not_to_have_css("opacity", "1")
    question.press("Enter")
    expect(view.locator(".written")).to_contain_text("unto Moses", timeout=PATIENCE)
    expect(view).not_to_contain_text("busy")

    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.locator(".lm-Menu [data-command='kernelmenu:restart']").click()
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(view).to_contain_text("restarted or stopped", timeout=PATIENCE)
    expect(view).to_contain_text("choose Restart Kernel and Run All Cells")
    expect(view).not_to_contain_text("Moses")


def test_open_run_all_use_a_view_save_and_follow_a_link(page, address, root):
    """It is one test, because Lab is slow to load."""
    source = root / "notebooks/00_map.py"
    cells = json.loads(source.with_suffix(".ipynb").read_bytes())["cells"]
    page.goto(address)
    notebook = page.locator(".jp-Notebook:visible")
    expect(notebook.locator("h1")).to_contain_text("0. The task", timeout=PATIENCE)
    check_reading(notebook)
    expect(notebook.get_by_role("link", name="Vaswani et al., 2017")).to_be_visible()
    chapters = sorted(path.name for path in root.glob("notebooks/*.ipynb"))
    expect(page.locator(".jp-DirListing-itemText")).to_have_text(chapters)
    untrusted = page.get_by_title(re.compile(r"0 of \d+ code cells trusted"))
    expect(untrusted).to_be_visible()
    tagged = [cell for cell in cells if cell["metadata"].get("tags")]
    expect(notebook.locator(".jp-InputPlaceholder")).to_have_count(len(tagged))

    expect(page.get_by_text("| Idle")).to_be_visible(timeout=PATIENCE)
    expect(notebook.locator(".solomon-view")).to_contain_text("choose Run All Cells")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu [data-command='runmenu:run-all']").click()
    view = notebook.locator(".view-write")
    # The kernel answers a view only when it has run every cell.
    expect(view).to_have_attribute("aria-busy", "false", timeout=PATIENCE)
    expect(notebook.get_by_text("[*]")).to_have_count(0)
    check_reading(notebook)

    view.locator("[name=temperature]").fill("0")
    view.locator("textarea").clear()
    # To Lab, b and Enter are commands.
    view.locator("textarea").press_sequentially("<b>\n")
    page.keyboard.insert_text("And it came to")
    expect(view.locator("textarea")).to_have_value("<b>\nAnd it came to")
    expect(view.locator(".written")).to_contain_text("came to pass", timeout=PATIENCE)
    assert notebook.locator(".jp-Cell").count() == len(cells)
    check_saving(page, notebook, source)
    check_a_busy_and_a_restarted_kernel(page, notebook)

    notebook.get_by_title("Tokenizer, adapted").click()
    expect(notebook.locator("h1")).to_contain_text("3. ", timeout=PATIENCE)
    check_reading(notebook)


def tab(page, name):
    return page.get_by_role("tabpanel", name=name)


def follow(page, link, name):
    """Click a link, and see its section's heading come into view in the tab `name`."""
    expect(link).to_have_attribute("href", re.compile("#"), timeout=PATIENCE)
    words = re.findall(r"\w+", link.get_attribute("href").partition("#")[2])
    title = re.compile(r"^\W*" + r"\W*".join(words) + r"\W*$", re.IGNORECASE)
    heading = tab(page, name).locator("h2, h3").filter(has_text=title)
    link.click()
    expect(heading).to_be_in_viewport(timeout=PATIENCE)
    expect(tab(page, name).locator("h1")).not_to_be_in_viewport()


def test_links_land_on_their_sections(page, address):
    page.set_viewport_size({"width": 1280, "height": 600})
    # In a workspace of its own, no other test's tabs are open.
    page.goto(address.replace("?", "lab/workspaces/links/tree/notebooks/00_map.ipynb?"))
    first, third, glossary = "00_map.ipynb", "03_tokenizer.ipynb", "glossary.md"
    # From an output and from prose, to a chapter and a page that are not yet open.
    follow(page, tab(page, first).get_by_title("Tokenizer, adapted"), third)
    follow(page, tab(page, third).locator("a[href*='glossary.md']").first, glossary)
    # Within a page, and then to a chapter and a page that are open.
    follow(page, tab(page, glossary).locator("p a[href^='#']").first, glossary)
    follow(page, tab(page, glossary).locator("a[href*='00_map']").last, first)
    follow(page, tab(page, first).locator("a[href*='#LLM']"), glossary)
