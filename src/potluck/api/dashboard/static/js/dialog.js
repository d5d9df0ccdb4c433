// One modal dialog at a time. The browser keeps focus inside it, and closes it on Escape.

import { el, redraw } from "./dom.js";
import { iconButton, prose } from "./widgets.js";

let shown = null;

/** `body` is called at each drawing. Resolves, on closing, to what `close` was given. */
export function showDialog(title, body) {
  return new Promise((resolve) => {
    shown = { title, body, resolve };
    redraw();
  });
}

/** Resolves once the dialog has gone, so that another may be shown. */
export function closeDialog() {
  const element = document.querySelector("dialog[open]");
  return new Promise((resolve) => {
    element.addEventListener("close", resolve);
    element.close("");
  });
}

export async function confirmed(title, text, verb) {
  const body = () => [
    el("p", prose(text)),
    el(
      "div.actions",
      el("button", { autofocus: true, onClick: close() }, "Cancel"),
      el("button.danger", { onClick: close("yes") }, verb),
    ),
  ];
  return (await showDialog(title, body)) === "yes";
}

export function dialog() {
  if (!shown) return null;
  const { title, body, resolve } = shown;
  const onClose = ({ target }) => {
    if (shown?.resolve === resolve) shown = null;
    resolve(target.returnValue);
    redraw();
  };
  return el(
    "dialog",
    { key: resolve, ref: open, onClose, "aria-labelledby": "dialog-title" },
    el("header", el("h2", { id: "dialog-title" }, title), iconButton("close", "Close", close())),
    body(),
  );
}

function open(element) {
  element?.showModal();
}

function close(value = "") {
  return ({ target }) => target.closest("dialog").close(value);
}
