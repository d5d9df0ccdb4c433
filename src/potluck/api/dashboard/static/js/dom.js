// Builds the page's elements, and schedules redraws. Strings only ever become text nodes.

import { h, isValidElement, render } from "../vendor/preact.js";

let view;
let due = false;

/** `el("p.note.wide", props, ...children)`, where props may be left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const [first] = children;
  const props = first?.constructor === Object && !isValidElement(first) ? children.shift() : {};
  const names = [...classes, props.class].filter(Boolean).join(" ");
  return h(tag, { ...props, class: names || undefined }, ...children);
}

export function mount(page) {
  view = page;
  redraw();
}

/** Call after any change of state. The page is drawn at most once a frame. */
export function redraw() {
  if (due) return;
  due = true;
  requestAnimationFrame(() => {
    due = false;
    render(view(), document.getElementById("app"));
  });
}
