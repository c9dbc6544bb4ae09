"""The rendered book, in a real browser with no network."""

import inspect
import re
import threading
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

import pytest
import torch
from playwright.sync_api import expect

import solomon
from book.helpers.architecture import PARTS, standalone
from book.helpers.components import COMPONENTS
from book.helpers.figures import DIAGRAMS
from book.tools.contents import ROOT, pages

PAGES = pages()
MAP = "The Annotated Transformer"  # the heading of one of its columns
PROSE = """() => {
  const article = document.querySelector("article").cloneNode(true);
  const notProse = article.querySelectorAll("pre, code, mjx-container, .solomon-view");
  notProse.forEach(e => e.remove());
  return article.textContent;
}"""
# The TeX of each equation that sticks out of the block that holds it, or of the page.
CLIPPED_EQUATIONS = """() => [...window.MathJax?.startup.document.math ?? []]
  .filter(({ typesetRoot }) => {
    const box = typesetRoot.querySelector("mjx-math").getBoundingClientRect();
    const room = typesetRoot.closest("div, p, td, th, li, dd").getBoundingClientRect();
    return box.left < room.left - 1 || box.right > Math.min(room.right, innerWidth) + 1;
  })
  .map(({ math }) => math)"""
# The start of each box that hides something at its side, and does not say so.
CUT_WITHOUT_A_CUE = """() => [...document.querySelectorAll("article *")]
  .filter(e => e.scrollWidth > e.clientWidth + 1 && e.clientWidth > 1)
  .filter(e => getComputedStyle(e).overflowX !== "visible")
  .filter(e => !e.closest("mjx-assistive-mml, select"))
  .filter(e => !getComputedStyle(e, "::before").content.includes("scroll"))
  .map(e => e.outerHTML.slice(0, 200))"""
# The text of each section of some HTML, by its id.
SECTIONS = """html => {
  const parsed = new DOMParser().parseFromString(html, "text/html");
  parsed.querySelectorAll("script, style").forEach(e => e.remove());
  const sections = [...parsed.querySelectorAll("section[id]")];
  return Object.fromEntries(sections.map(s => [s.id, s.textContent]));
}"""
# Each picture's box, the box that holds it, and the shape of its file.
PICTURES = """all => all.map(image => [
  image.getBoundingClientRect(),
  image.parentElement.getBoundingClientRect(),
  image.naturalHeight / image.naturalWidth,
])"""
TWO_FRAMES = "new Promise(r => requestAnimationFrame(() => requestAnimationFrame(r)))"
# A term, and the chapter that explains it.
SEARCHES = {
    "backpropagation": "01_gradients",
    "gradient descent": "01_gradients",
    "softmax": "02_bigram",
    "positional encoding": "05_positions",
    "RoPE": "05_positions",
    "multi-head attention": "06_heads",
    "cross-attention": "14_encoder",
    "warmup": "12_learning",
    "warm-up": "12_learning",
    "top-p": "09_decoding",
    "KV cache": "10_cache",
    "LSTM": "15_recurrence",
    "induction": "17_inside",
}
# What a learner types, and the page that must come first.
QUESTIONS = {
    "BPE": "03_tokenizer",
    "skip connection": "07_layers",
    "Windows": "install",
    "what is attention": "04_attention",
    "windows": "install",
    "window": "10_cache",
    "What is an embedding?": "02_bigram",
    "how does backprop work": "01_gradients",
    "how do I install": "install",
    "layernorm": "07_layers",
    "FFN": "07_layers",
    "what is a transformer": "00_map",
    "seq2seq": "14_encoder",
    "test set": "13_training",
    "optimizer": "01_gradients",
    "attension": "04_attention",
}
# Each line of an output that has columns, where it starts, and its height.
ROWS = """all => all.flatMap(output => {
  const walker = document.createTreeWalker(output, NodeFilter.SHOW_TEXT);
  const rows = [];
  while (walker.nextNode()) {
    for (const row of walker.currentNode.data.matchAll(/^.*\\S  +[^:\\n]+/gm)) {
      const range = new Range();
      range.setStart(walker.currentNode, row.index);
      range.setEnd(walker.currentNode, row.index + row[0].length);
      const { x, height } = range.getBoundingClientRect();
      rows.push([row[0], Math.round(x - output.getBoundingClientRect().x), height]);
    }
  }
  return rows;
})"""
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (solomon, solomon.proofs)
    for name in package.__all__
    if name != "proofs"
}
MODULES = [
    path
    for path, thing in PUBLIC.items()
    if inspect.isclass(thing) and issubclass(thing, torch.nn.Module)
]


@pytest.fixture(scope="module")
def server(site):
    """The address at which the book is served, on this machine alone."""
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as served:
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{served.server_port}"
        served.shutdown()


@pytest.fixture(scope="module")
def blank(browser):
    """An empty page of a phone's size, in which to parse and draw files."""
    page = browser.new_page(viewport={"width": 390, "height": 900}, offline=True)
    yield page
    page.close()


@pytest.fixture(scope="module")
def section_at(blank):
    """The text of the section that a link leads to, which may not be a whole page."""

    @cache
    def sections(path):
        html = Path(url2pathname(path)).read_text(encoding="utf-8")
        return blank.evaluate(SECTIONS, html)

    def find(url):
        link = urlparse(url)
        assert link.fragment, f"{link.path} is the top of a page"
        return sections(link.path)[link.fragment]

    return find


def targets(links):
    script = "all => all.map(a => new URL(a.getAttribute('href'), location).href)"
    return links.evaluate_all(script)


def targets_in_each(elements, links):
    script = """(all, links) => all.map(e => [...e.querySelectorAll(links)]
      .map(a => new URL(a.getAttribute("href"), location).href))"""
    return elements.evaluate_all(script, links)


@cache
def ids_in(path):
    return set(re.findall(r'id="([^"]*)"', path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("name", PAGES)
def test_page(visit, blank, name):
    page = visit(name, 390)
    assert page.locator("article h1").is_visible()
    assert not re.search(r"\\[a-zA-Z(\[]|\$\S|\{cite", page.evaluate(PROSE))
    assert page.locator(".math:not(:has(mjx-container)), mjx-merror").count() == 0
    for alt, loaded in page.eval_on_selector_all(
        "article img", "all => all.map(i => [i.alt, i.naturalWidth])"
    ):
        assert loaded and len(alt.split()) > 5
    for link in map(urlparse, set(targets(page.locator("a[href]")))):
        if link.scheme == "file":
            target = Path(url2pathname(link.path))
            assert target.is_file(), link.path
            if link.fragment:
                assert unquote(link.fragment) in ids_in(target)
    if name.startswith("notebooks/"):
        assert page.locator(f"a[href$='_sources/{name}.ipynb']").count() == 1
    for view in page.locator(".solomon-view").all():
        view.scroll_into_view_if_needed()
        expect(view).to_have_attribute("aria-busy", "false", timeout=60_000)
        assert view.locator(".status").inner_text() == ""
    page.eval_on_selector_all("article details", "all => all.map(d => d.open = true)")
    check_layout(page, 390)
    check_rows_are_whole(page)
    check_diagrams_are_legible(page, blank)
    check_layout(page, 1280)


def check_layout(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.evaluate(TWO_FRAMES)
    page.evaluate(TWO_FRAMES)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(CLIPPED_EQUATIONS) == []
    assert page.evaluate(CUT_WITHOUT_A_CUE) == []
    pictures = page.locator(".cell_output img:not(.architecture *)")
    for box, room, shape in pictures.evaluate_all(PICTURES):
        check_picture(box, room, shape)


def check_picture(box, room, shape):
    """It is centred, in proportion, and 480 pixels wide or as wide as there is room."""
    left = box["x"] - room["x"]
    assert left == pytest.approx((room["width"] - box["width"]) / 2, abs=1)
    assert box["width"] == pytest.approx(min(480, room["width"]), abs=1)
    assert box["width"] > 0
    assert box["height"] == pytest.approx(shape * box["width"], abs=2)


def check_rows_are_whole(page):
    """No row of an output wraps, and all start at the same place."""
    rows = page.locator(".cell_output .output pre").evaluate_all(ROWS)
    assert [text for text, _, height in rows if height > 20] == []
    assert len({start for _, start, _ in rows}) <= 1


def smallest_label(svg):
    """The height on the screen of the smallest text in an SVG, in pixels."""
    return svg.locator("text, tspan").evaluate_all(
        """all => Math.min(...all.map(text => {
          const { a, b } = text.getScreenCTM();
          return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
        }))"""
    )


def check_diagrams_are_legible(page, blank):
    """A page cannot look inside an <img>, so each is drawn again at the same width."""
    for url, width in page.locator("article img[src$='.svg']").evaluate_all(
        "all => all.map(image => [image.src, image.getBoundingClientRect().width])"
    ):
        drawing = Path(url2pathname(urlparse(url).path)).read_text(encoding="utf-8")
        blank.set_content(f"<style>svg {{ width: {width}px }}</style>{drawing}")
        assert smallest_label(blank.locator("svg")) >= 11, url


def test_only_the_search_page_loads_the_index(site):
    chapter = (site / "notebooks/04_attention.html").read_text(encoding="utf-8")
    assert "searchindex.js" not in chapter and "width=device-width" in chapter
    assert "searchindex.js" in (site / "search.html").read_text(encoding="utf-8")


def test_icons_are_drawn_from_the_font_with_no_script(visit):
    page = visit("book/manual/limits")
    assert page.locator("script[src*=fontawesome]").count() == 0
    icon = page.locator(".dropdown-download-buttons .fa-download")
    expect(icon).to_have_css("font-family", re.compile("Font Awesome"))
    assert icon.bounding_box()["width"] > 10
    loaded = "[...document.fonts].filter(f => f.status == 'loaded').map(f => f.family)"
    assert "Font Awesome" in str(page.evaluate(loaded))
    page.locator(".search-button-field:visible").first.click()
    glass = page.locator("dialog[open] .fa-magnifying-glass").bounding_box()
    field = page.locator("dialog[open] input[type=search]").bounding_box()
    assert glass["x"] + glass["width"] <= field["x"] + 1


def test_a_sidebar_slides_unless_the_reader_asks_for_less_motion(visit):
    page = visit("book/manual/limits")
    sidebar = page.locator("#pst-primary-sidebar")
    expect(sidebar).to_have_css("transition-duration", "0s")
    page.emulate_media(reduced_motion="no-preference")
    expect(sidebar).not_to_have_css("transition-duration", "0s")


def test_every_diagram_is_on_a_page(site):
    shown = set()
    for name in PAGES:
        html = (site / f"{name}.html").read_text(encoding="utf-8")
        article = html[html.index("<article") : html.rindex("</article>")]
        for file in re.findall(r'<img [^>]*src="[^"]*/([^"/]+\.svg)"', article):
            shown.add((site / "_images" / file).read_text(encoding="utf-8"))
    assert len(shown) == len([*DIAGRAMS.glob("*.svg")])


@pytest.mark.parametrize("name", ["book/index", "notebooks/00_map"])
def test_the_drawing_is_legible_and_leads_to_sections(visit, section_at, name):
    page = visit(name, 390)
    links = page.locator(".architecture a")
    for (key, *_), url in zip(PARTS, targets(links), strict=True):
        assert COMPONENTS[key].ours.replace("`", "") in section_at(url)
    page.evaluate("document.documentElement.dataset.theme = 'dark'")
    expect(page.locator(".architecture img")).to_have_css("padding", "0px")
    # Put the drawing itself in its picture's place, to see what the links lie over.
    page.locator(".architecture img").evaluate(
        "(img, svg) => img.outerHTML = svg", standalone()
    )
    assert smallest_label(page.locator(".architecture svg")) >= 11
    # All in one instant: a view above the drawing moves it down as the model writes.
    over, under = page.evaluate(
        """["a", "rect[rx='6']"].map(css =>
          [...document.querySelectorAll(`.architecture ${css}`)]
            .map(e => e.getBoundingClientRect())
            .map(({ x, y, width, height }) => ({ x, y, width, height })))"""
    )
    assert len(over) == len(PARTS)
    for link, box in zip(over, under, strict=True):
        assert link == pytest.approx(box, abs=2)


@pytest.mark.parametrize(
    ("name", "last"), [("book/PLAN", 99), ("notebooks/11_model", 11)]
)
def test_the_map_leads_to_sections_and_to_the_api(visit, section_at, name, last):
    components = [each for each in COMPONENTS.values() if int(each.chapter[:2]) <= last]
    table = visit(name, 390).locator("table.cards", has_text=MAP)
    check_cards(table)
    rows = table.locator("tbody tr")
    for component, (*entries, section) in zip(
        components, targets_in_each(rows, "a"), strict=True
    ):
        assert f"/{component.chapter}.html" in section
        assert component.ours.replace("`", "") in section_at(section)  # its mark
        names = re.findall(r"`(\w+)`", component.name)
        public = [name for name in names if name in solomon.__all__]
        for name, entry in zip(public, entries, strict=True):
            assert f"from solomon import {name}\n" in section_at(entry)


def check_cards(table):
    """On a phone, each cell of the map is as wide as the page, and has a label."""
    cells = table.locator("td").evaluate_all(
        """all => all.map(td => [
          td.getBoundingClientRect(), getComputedStyle(td, "::before").content
        ])"""
    )
    assert all(box["width"] > 300 and box["right"] <= 390 for box, _ in cells)
    assert {label.strip('"') for _, label in cells} == {"The paper", MAP, "This book"}


@pytest.mark.parametrize("drawer", ["primary", "secondary"])
def test_a_drawer_closes_when_its_link_is_followed(visit, drawer):
    page = visit("book/manual/changing", 390)
    page.locator(f".{drawer}-toggle:visible").click()
    # The links that stay on the page are those that could leave the drawer open.
    link = page.locator("dialog[open] a[href^='#']:visible").last
    anchor = link.get_attribute("href")
    link.click()
    expect(page.locator("dialog[open]")).to_have_count(0)
    heading = page.locator("article h1" if anchor == "#" else f"{anchor} > h2").first
    expect(heading).to_be_in_viewport()
    page.locator(f".{drawer}-toggle:visible").click()
    expect(link).to_be_in_viewport()


def test_on_a_phone_a_tap_leaves_a_diagram_as_it_is(browser, site):
    phone = {"width": 390, "height": 800}
    page = browser.new_page(viewport=phone, is_mobile=True, has_touch=True)
    address = (site / "notebooks/06_heads.html").as_uri()
    page.goto(address)
    diagram = page.locator("article img[src$='.svg']").first
    diagram.tap()
    page.locator(".primary-toggle:visible").tap()  # it is still there to be tapped
    assert page.url == address and diagram.bounding_box()["width"] > 340
    page.close()


def test_the_sidebar_shows_the_current_page_and_search(visit):
    current = ".bd-docs-nav li.current > a"
    for name in ["book/manual/limits", "notebooks/00_map", "book/manual/runs"]:
        page = visit(name)
        expect(page.locator(current)).to_be_in_viewport(ratio=1)
        search = page.locator(".bd-sidebar-primary .search-button-field")
        expect(search).to_be_in_viewport(ratio=1)
    page = visit("book/manual/limits", 390)
    page.locator(".primary-toggle:visible").click()
    expect(page.locator(current)).to_be_in_viewport(ratio=1)


def test_each_api_entry_has_a_heading_and_leads_to_its_source(visit, section_at):
    page = visit("book/manual/api")
    contents = page.locator("nav.page-toc a").all_text_contents()
    entries = page.locator("#every-name > section").evaluate_all(
        """all => Object.fromEntries(all.map(section => {
          const place = section.querySelector("p");
          const url = place.querySelector("a")?.href;
          const file = place.querySelector("code")?.textContent;
          const name = section.querySelector("h3 code").textContent;
          return [name, [url, file, section.textContent]];
        }))"""
    )
    for path, thing in PUBLIC.items():
        name = path.rpartition(".")[2]
        url, file, text = entries[name]
        assert name in map(str.strip, contents)
        if thing.__module__.startswith("solomon.tools."):
            code = (ROOT / file).read_text(encoding="utf-8")
        else:
            code = section_at(url)
        assert re.search(rf"(def|class) {name}\b", code)
        if path in MODULES:  # its `forward` has shapes, as (B, T) or (..., d_model)
            shape = r"\((\.\.\.|…|\w+), [^()]+\)"
            assert re.search(rf"{name}\.forward\(.*\n+.*{shape}", text), name


def test_each_term_of_the_glossary_leads_to_a_section(visit):
    definitions = visit("book/manual/glossary").locator("article section section > p")
    assert definitions.count()
    for links in targets_in_each(definitions, "a"):
        assert links and all(urlparse(url).fragment for url in links), links


def results(page):
    """The address and the excerpt of each result on a search page."""
    expect(page.locator(".search-summary")).to_contain_text("match")
    return page.locator("ul.search li").evaluate_all(
        "all => all.map(li => [li.firstChild.href, li.lastChild.textContent])"
    )


def search_again(page, query):
    """Search from a page that is already open, since loading it takes longest."""
    page.evaluate("q => { Search.output.replaceChildren(); Search.query(q); }", query)
    return results(page)


def test_search_finds_explanations_and_names_and_sometimes_nothing(visit):
    page = visit("search", query="?q=beam_search")
    assert any(url.endswith("api.html#beam-search") for url, _ in results(page)[:3])
    for term, chapter in SEARCHES.items():
        found = search_again(page, term)
        assert any(f"/{chapter}.html" in url for url, _ in found[:3]), (term, found[:3])
        for _, excerpt in found:
            assert not re.search(r"\\[a-z(\[]{2}|# export|from \S+ import ", excerpt)
    only_in_code = search_again(page, "slope_at_guess")
    assert any("/01_gradients.html" in url for url, _ in only_in_code)
    for query in ["zzzyzx", "(*[", "<img src=x>"]:
        assert search_again(page, query) == []


def test_search_puts_first_what_a_learner_means(visit):
    page = visit("search", query="?q=tokeniser+vocabluary")
    assert results(page)
    expect(page.locator(".search-summary")).to_contain_text("tokeniser vocabulary")
    firsts = {
        query: [
            Path(urlparse(url).path).stem for url, _ in search_again(page, query)[:1]
        ]
        for query in QUESTIONS
    }
    assert firsts == {query: [name] for query, name in QUESTIONS.items()}


def test_search_has_excerpts_where_the_book_is_served(server, browser):
    page = browser.new_page()
    page.goto(f"{server}/book/manual/install.html")
    page.locator(".search-button-field:visible").first.click()
    page.keyboard.type("induction\n")
    url, excerpt = results(page)[0]
    assert "induction" in excerpt.lower() and len(excerpt.split()) > 10
    page.locator("ul.search a").first.click()
    expect(page.locator(f"[id='{urlparse(url).fragment}'] > h2")).to_be_in_viewport()
    page.close()
