// What a narrow screen needs and CSS cannot do alone.
"use strict";

(() => {
  const SMALLEST_EQUATION = 0.7; // of its full size; one that is still too wide scrolls
  const WORDY = 14; // characters in the average cell of a table of prose, not of numbers
  const FULL_LINE = 88; // characters that fit a wide page
  const GAP = /  /; // two spaces together, which only columns and indents have
  const BOXES = "pre, div.math, .pst-scrollable-table-container"; // what may scroll sideways
  const all = (selector) => [...document.querySelectorAll(`.bd-article :is(${selector})`)];

  // Label the cells of each wide table of prose, for book.css to stack as cards.
  function labelCards(table) {
    const labels = [...table.querySelectorAll("thead th")].map((th) => th.textContent.trim());
    const cells = [...table.querySelectorAll("td")];
    const length = cells.reduce((sum, cell) => sum + cell.textContent.trim().length, 0);
    if (labels.length < 3 || length < WORDY * cells.length) return;
    table.classList.add("cards");
    for (const cell of cells) cell.dataset.label = labels[cell.cellIndex];
  }

  const span = (className, textContent) =>
    Object.assign(document.createElement("span"), { className, textContent });

  // Tell the rows of an output that is set in columns, which book.css keeps whole, from
  // its sentences, which it wraps. A failed proof is a row and then a sentence.
  function markLines(output) {
    const hasColumns = GAP.test(output.textContent);
    function marked(line) {
      if (!line.trim()) return line;
      const [, row, reason] = line.match(/^((?:FAIL|MEANT) .*?:) (.+)/) ?? [];
      if (reason) return [span("output-row", row), " ", span("output-reason", reason)];
      const isRow = GAP.test(line) || (hasColumns && line.length <= FULL_LINE);
      return span(isRow ? "output-row" : "output-sentence", line);
    }
    const texts = [...output.childNodes].filter((node) => node instanceof Text);
    for (const text of texts) text.replaceWith(...text.data.split(/(\n)/).flatMap(marked));
  }

  function fittingSize(holder) {
    const width = holder.querySelector("mjx-math")?.getBoundingClientRect().width;
    const room = holder.closest("div, p, td, th, li, dd").clientWidth - 4;
    return width > room ? `${100 * Math.max(room / width, SMALLEST_EQUATION)}%` : "";
  }

  // All are measured before any is changed, or the page would be laid out again for each.
  function fit() {
    const equations = all(".math");
    for (const holder of equations) holder.style.fontSize = "";
    equations.map(fittingSize).forEach((size, index) => (equations[index].style.fontSize = size));
    const boxes = all(BOXES);
    const wide = boxes.map((box) => box.scrollWidth > box.clientWidth + 1);
    boxes.forEach((box, index) => box.classList.toggle("scrolls", wide[index]));
  }

  all("table").forEach(labelCards);
  all(".cell_output .output pre").forEach(markLines);

  // A box's size changes with the window, and when a folded cell is opened.
  const observer = new ResizeObserver(() => requestAnimationFrame(fit));
  all(BOXES).forEach((box) => observer.observe(box));
  document.querySelectorAll(".bd-article").forEach((article) => observer.observe(article));
  addEventListener("load", async () => {
    await window.MathJax?.startup?.promise;
    await document.fonts.ready;
    fit();
  });
})();
