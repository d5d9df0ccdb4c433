// The small parts that every tab uses.

import { Component, h } from "../vendor/preact.js";
import { el } from "./dom.js";

const COPIED_SHOWN_MS = 2000;
const ICONS = {
  add: "M10 4v12M4 10h12",
  close: "M5 5l10 10M15 5L5 15",
  dark: "M16.5 12A7 7 0 0 1 8 3.5 7 7 0 1 0 16.5 12z",
  delete: "M4 6h12M8 6V3.5h4V6M5.5 6l.7 10.5h7.6L14.5 6",
  edit: "M4 16l.8-3.6L13.5 3.7l2.8 2.8-8.7 8.7zM11.5 5.7l2.8 2.8",
  history: "M3.5 5h13M3.5 10h13M3.5 15h8",
  leave: "M8 3.5H4v13h4M8 10h9M14 7l3 3-3 3",
  light:
    "M10 7a3 3 0 1 0 0 6 3 3 0 0 0 0-6M10 2v2M10 16v2M2 10h2M16 10h2" +
    "M4.3 4.3l1.4 1.4M14.3 14.3l1.4 1.4M4.3 15.7l1.4-1.4M14.3 5.7l1.4-1.4",
  picture: "M3 4h14v12H3zM3 13.5l4-4 3.5 3.5 2.5-2.5 4 4M13 7.3v.1",
  retry: "M16 10a6 6 0 1 1-1.8-4.3M14.7 2.5v3.7H11",
  settings: "M3 6h14M3 14h14M7 3.5v5M13 11.5v5",
};
const HUES = [195, 70, 295, 145, 345, 250, 110, 45];

const hues = new Map(); // A machine keeps its hue while others come and go.

/** A style that gives `.tinted` elements the machine's colour as `--tint`. */
export function tint(name) {
  if (!hues.has(name)) {
    const cycle = Math.floor(hues.size / HUES.length);
    hues.set(name, HUES[hues.size % HUES.length] + 18 * cycle);
  }
  return { "--hue": `${hues.get(name)}` };
}

export function icon(name) {
  const path = el("path", { d: ICONS[name] });
  return el("svg.icon", { viewBox: "0 0 20 20", "aria-hidden": true }, path);
}

export function iconButton(name, label, onClick, props) {
  const named = { type: "button", "aria-label": label, title: label };
  return el("button.plain.square", { ...named, onClick, ...props }, icon(name));
}

/** `tone` is good, busy, bad or nothing. */
export function badge(text, tone) {
  return el("span.badge", { class: tone }, text);
}

export function meter(fraction, label) {
  const percent = Math.round(100 * Math.min(1, fraction || 0));
  return el(
    "span.meter",
    { role: "progressbar", "aria-label": label, "aria-valuenow": percent },
    el("span", { style: { width: `${percent}%` } }),
  );
}

/** Renders a node's message, in which commands are between backticks. */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", part) : part));
}

export function notice(tone, text, ...actions) {
  const role = tone === "bad" ? "alert" : "status";
  return el("div.notice", { class: tone, role }, el("p", prose(text)), ...actions);
}

export function field(title, hint, tag, props, ...children) {
  return el("label.field", el("strong", title), el(tag, props, ...children), el("small.muted", hint));
}

/** Machines' names often differ only at the end, so a long one loses its middle. */
export function machineName(name, tag = "span") {
  const letters = [...name];
  const tail = letters.splice(Math.max(8, letters.length - 4)).join("");
  return el(`${tag}.name`, { title: name }, el("span.clipped", letters.join("")), tail);
}

/** One line that may be too long for its place. */
export function clipped(text, tag = "span") {
  return el(`${tag}.clipped`, { title: text }, text);
}

/** A button whose label says for a moment whether copying worked. */
class Copy extends Component {
  copy = async ({ currentTarget }) => {
    const copied = await toClipboard(this.props.text, currentTarget);
    this.setState({ result: copied ? "Copied" : "Select it to copy" });
    setTimeout(() => this.setState({ result: null }), COPIED_SHOWN_MS);
  };

  render({ label }, { result }) {
    const props = { type: "button", "aria-live": "polite", onClick: this.copy };
    return el("button.plain.small", props, result ?? label);
  }
}

export function copyButton(text, label = "Copy") {
  return h(Copy, { text, label });
}

async function toClipboard(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, there is no Clipboard API.
    const field = Object.assign(document.createElement("textarea"), { value: text });
    field.className = "unseen";
    button.after(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    button.focus();
    return copied;
  }
}
