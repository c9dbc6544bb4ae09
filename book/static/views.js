// The two things to play with. Their numbers come from book/views.py.
// Tokens reach the page through textContent alone, so that they stay text.
"use strict";

(() => {
  function element(parent, tag, properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  function menu(parent, name, choices) {
    const label = element(parent, "label", { textContent: name });
    const select = element(label, "select", { name });
    for (const choice of choices) element(select, "option", { textContent: choice });
    return select;
  }

  function slider(parent, name, settings) {
    const label = element(parent, "label", { textContent: name });
    const input = element(label, "input", { type: "range", name, ...settings });
    return [input, element(label, "output")];
  }

  const visible = (token) => token.replaceAll(" ", "·").replaceAll("\n", "↵");

  function attentionView(root) {
    const { texts } = VIEW_DATA;
    const controls = element(root, "div", { className: "controls" });
    const text = menu(controls, "text", texts.map((entry) => entry.text));
    const layer = menu(controls, "layer", texts[0].weights.keys());
    const head = menu(controls, "head", texts[0].weights[0].keys());
    const line = element(root, "p", { className: "tokens" });
    const caption = element(root, "p", { className: "reading", ariaLive: "polite" });
    let query;

    function paint() {
      const { tokens, weights } = texts[text.selectedIndex];
      const row = weights[layer.selectedIndex][head.selectedIndex][query];
      [...line.children].forEach((button, key) => {
        button.style.background = `rgba(230, 159, 0, ${0.8 * Math.sqrt(row[key] / 100)})`;
        button.className = key === query ? "query" : key > query ? "future" : "";
      });
      const most = row.indexOf(Math.max(...row));
      caption.textContent =
        `“${visible(tokens[query])}” at position ${query} gives ${row[most]}% of its ` +
        `attention to “${visible(tokens[most])}” at position ${most}.`;
    }

    function lay() {
      const { tokens } = texts[text.selectedIndex];
      line.replaceChildren();
      tokens.forEach((token, index) => {
        const point = () => ((query = index), paint());
        const handlers = { onmouseenter: point, onfocus: point, onclick: point };
        element(line, "button", { textContent: visible(token), ...handlers });
      });
      query = tokens.length - 1;
      paint();
    }

    text.onchange = lay;
    layer.onchange = head.onchange = paint;
    lay();
  }

  // Temperature, then top-k, then top-p, as Sampler does. `sorted` is likeliest first.
  function filtered(sorted, temperature, k, p) {
    const normalised = (values) => {
      const total = values.reduce((a, b) => a + b);
      return values.map((value) => value / total);
    };
    if (temperature === 0) return [1];
    const top = sorted.slice(0, k).map((logP) => Math.exp((logP - sorted[0]) / temperature));
    let mass = 0;
    const reached = (share) => p < 1 && (mass += share) - share >= p * (1 - 1e-6);
    return normalised(normalised(top).filter((share) => !reached(share)));
  }

  function samplingView(root) {
    const { prompts, vocabulary } = VIEW_DATA;
    const controls = element(root, "div", { className: "controls" });
    const prompt = menu(controls, "prompt", prompts.map((entry) => entry.text));
    const [heat, heatShown] = slider(controls, "temperature", { max: 2, step: 0.05, value: 1 });
    const [k, kShown] = slider(controls, "top-k", { min: 1, max: 51, value: 51 });
    const [p, pShown] = slider(controls, "top-p", { min: 0.05, max: 1, step: 0.05, value: 1 });
    const bars = element(root, "div", { className: "bars" });
    const caption = element(root, "p", { className: "reading", ariaLive: "polite" });

    function paint() {
      const { logP } = prompts[prompt.selectedIndex];
      const order = [...logP.keys()].sort((a, b) => logP[b] - logP[a]);
      const limit = k.value === k.max ? Infinity : +k.value;
      const shares = filtered(order.map((id) => logP[id]), +heat.value, limit, +p.value);
      heatShown.value = heat.value;
      kShown.value = limit === Infinity ? "off" : limit;
      pShown.value = p.value === p.max ? "off" : p.value;
      bars.replaceChildren();
      order.slice(0, 10).forEach((id, rank) => {
        const share = shares[rank] ?? 0;
        element(bars, "span", { textContent: visible(vocabulary[id]) });
        element(bars, "span", { className: "bar" }).style.width = `${100 * share}%`;
        const label = rank < shares.length ? `${(100 * share).toFixed(1)}%` : "cut";
        element(bars, "span", { className: "share", textContent: label });
      });
      caption.textContent = `${shares.length} of ${logP.length} tokens can be drawn.`;
    }

    root.oninput = paint;
    paint();
  }

  document.addEventListener("DOMContentLoaded", () => {
    for (const root of document.querySelectorAll(".view")) {
      root.replaceChildren();
      root.classList.add("tex2jax_ignore", "mathjax_ignore");
      (root.classList.contains("attention") ? attentionView : samplingView)(root);
    }
  });
})();
