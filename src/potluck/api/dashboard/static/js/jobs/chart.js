// A job's curves on one pair of axes. The lines stretch to fit; the labels are HTML, and don't.

import { el, redraw } from "../dom.js";
import { figure } from "../format.js";

const LINE_STYLES = 4;

let pointed = null; // This is the chart under the pointer, and how far across it that is.

/** `curves` has each one's [step, value] pairs by name, and `noun` says what a step is. */
export function chart(id, curves, noun) {
  const drawn = Object.entries(curves).filter(([, points]) => points.length > 0);
  if (!drawn.length) return null;
  const all = drawn.flatMap(([, points]) => points);
  const [first, last] = extent(all.map(([step]) => step));
  const levels = ticks(...extent(all.map(([, value]) => value)));
  const x = (step) => percent(step, first, last);
  const y = (value) => 100 - percent(value, levels[0].value, levels.at(-1).value);
  const at = pointed?.id === id ? Math.round(first + pointed.across * (last - first)) : null;

  const style = (index) => `series-${index % LINE_STYLES}`;
  const line = ([, points], index) => {
    const path = points.map(([step, value]) => `${x(step)} ${y(value)}`).join("L");
    // A line of no length still draws its round ends, so a lone point shows.
    return el(points.length > 1 ? "path" : "path.lone", { class: style(index), d: `M${path}h0` });
  };
  const key = ([name, points], index) => {
    const [, value] = at === null ? points.at(-1) : nearest(points, at);
    const sample = el("path", { class: style(index), d: "M1 4h20" });
    const icon = el("svg", { viewBox: "0 0 22 8", "aria-hidden": true }, sample);
    return el("li", icon, `${name} `, el("strong", digits(value)));
  };
  const point = ({ currentTarget, clientX }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    pointed = { id, across: Math.min(1, Math.max(0, (clientX - left) / width)) };
    redraw();
  };
  const leave = () => {
    pointed = null;
    redraw();
  };

  return el(
    "figure.chart",
    el("figcaption", el("ul", drawn.map(key))),
    el(
      "div.plot",
      {
        role: "img",
        "aria-label": drawn.map((curve) => inWords(curve, noun)).join(" "),
        onPointerMove: point,
        onPointerLeave: leave,
      },
      levels.map(({ value, text }) => el("span.level", { style: { top: `${y(value)}%` } }, el("span", text))),
      at !== null && el("span.pointer", { style: { left: `${x(at)}%` } }),
      el("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, drawn.map(line)),
    ),
    el(
      "p.axis",
      { "aria-hidden": true },
      el("span", figure(first)),
      el("span", at === null ? noun : `${noun} ${figure(at)}`),
      el("span", figure(last)),
    ),
  );
}

function extent(values) {
  return [Math.min(...values), Math.max(...values)];
}

function percent(value, from, to) {
  // Halved, since the difference of two finite scores need not be finite.
  return from === to ? 50 : 100 * ((value / 2 - from / 2) / (to / 2 - from / 2));
}

/** A few round values, the first and last of which enclose `low` and `high`. */
function ticks(low, high) {
  const rough = high / 4 - low / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((times) => times * power >= rough);
  const start = Math.floor(low / gap);
  const length = Math.ceil(high / gap) - start + 1;
  const values = Array.from({ length }, (_, n) => (start + n) * gap);
  const usable = values.length > 1 && values.every(Number.isFinite);
  return (usable ? values : [...new Set([low, high])]).map((value) => ({ value, text: digits(value, 6) }));
}

function nearest(points, step) {
  const distance = (point) => Math.abs(point[0] - step);
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
}

function digits(value, most = 4) {
  const size = Math.abs(value);
  const plain = size === 0 || (size >= 1e-4 && size < 1e6);
  const notation = plain ? "standard" : "scientific";
  return value.toLocaleString("en", { notation, maximumSignificantDigits: plain ? most : 3 });
}

function inWords([name, points], noun) {
  const [from, to] = [points[0], points.at(-1)].map(([at, value]) => `${digits(value)} at ${noun} ${figure(at)}`);
  return points.length === 1 ? `${name}: ${to}.` : `${name}: from ${from} to ${to}.`;
}
