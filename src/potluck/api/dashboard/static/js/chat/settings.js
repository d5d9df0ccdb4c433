// The chat's model, system prompt and sampling options, kept in this browser.

import { showDialog } from "../dialog.js";
import { el, redraw } from "../dom.js";
import * as storage from "../storage.js";
import { field } from "../widgets.js";

// Requests leave out what is null, so the model's own settings apply.
const DEFAULTS = { model: "", system: "", temperature: null, top_p: null, max_tokens: null };

export const settings = { ...DEFAULTS, ...storage.read("settings") };

let limitBefore, typedLimit; // As the dialog opened, and as the field is now.

export function change(values) {
  Object.assign(settings, values);
  storage.write("settings", { ...storage.read("settings"), ...values });
  redraw();
}

export function showSettings() {
  limitBefore = settings.max_tokens;
  typedLimit = `${limitBefore ?? ""}`;
  showDialog("Chat settings", () => [
    field("System prompt", "Sent before every chat.", "textarea", {
      rows: 3,
      value: settings.system,
      onInput: ({ target }) => change({ system: target.value }),
    }),
    slider("Temperature", "temperature", 0, 2, "0 always takes the likeliest token."),
    slider("Top p", "top_p", 0.05, 1, "Lower leaves out more of the unlikely tokens."),
    limitField(),
  ]);
}

/** What is typed stays in the field, so that a mistake is shown and never becomes another number. */
function limitField() {
  const wrong = !isLimit(typedLimit);
  const hint = wrong
    ? el("span.wrong", { role: "alert" }, "Not saved. Give a whole number from 1, or nothing.")
    : "In tokens. Leave it empty for no limit.";
  const onInput = ({ target }) => {
    typedLimit = target.value;
    change({ max_tokens: isLimit(typedLimit) ? Number(typedLimit) || null : limitBefore });
  };
  const props = { inputMode: "numeric", value: typedLimit, "aria-invalid": wrong, onInput };
  return field("Longest answer", hint, "input", props);
}

function isLimit(text) {
  return /^\s*([1-9]\d{0,6})?\s*$/.test(text);
}

function slider(title, name, min, max, hint) {
  const onInput = ({ target }) => change({ [name]: target.valueAsNumber });
  const value = settings[name];
  const unset = value === null;
  const props = { type: "range", min, max, step: 0.05, value: value ?? 1, onInput };
  const shown = unset ? el("span.muted", "The model's own") : el("span", value);
  return el(
    "div.slider",
    { class: unset && "unset" },
    field([title, shown], hint, "input", { ...props, "aria-valuetext": unset ? "The model's own" : null }),
    el("button.small", { disabled: unset, onClick: () => change({ [name]: null }) }, "Reset"),
  );
}
