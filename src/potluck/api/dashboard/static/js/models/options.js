// The dialog that loads a model with a context, a cache type and replicas, and plans as they change.

import { call } from "../api.js";
import { closeDialog, showDialog } from "../dialog.js";
import { el, redraw } from "../dom.js";
import { placementsOf } from "../feed.js";
import { shortName } from "../format.js";
import { field } from "../widgets.js";
import { load, runningOptions } from "./actions.js";
import { verdict } from "./verdict.js";

const TYPING_MS = 300;
const CACHE_TYPES = {
  f16: "f16: full precision",
  q8_0: "q8_0: about half the memory",
  q4_0: "q4_0: about a quarter",
};

/** `more` adds to the subject of the load, as `adviceButtons` describes it. */
export async function showOptions(model, more = {}) {
  const { kv_cache = "f16", replicas = 1 } = runningOptions(model);
  const context = placementsOf(model).find((each) => each.context_remembered)?.context ?? "";
  const typed = { context: `${context}`, kv_cache, replicas: `${replicas}` };
  let fit, timer, planning;

  const subject = () => ({ ...more, model, options: parsed(typed) });
  const cancel = () => {
    clearTimeout(timer);
    planning?.abort();
  };
  const plan = async () => {
    const { signal } = (planning = new AbortController());
    const result = await call("v1/cluster/plan", { body: { model, ...parsed(typed) }, signal }).then(
      (proposal) => ({ proposal }),
      (error) => ({ error }),
    );
    if (!signal.aborted) fit = result;
    redraw();
  };
  const changed = () => {
    cancel();
    fit = parsed(typed) && { checking: true };
    if (fit) timer = setTimeout(plan, TYPING_MS);
    redraw();
  };
  const bound = (name) => ({
    value: typed[name],
    onInput: ({ target }) => {
      typed[name] = target.value;
      changed();
    },
  });
  const number = (title, name, hint, props) => {
    const wrong = parsed({ context: "", replicas: "1", [name]: typed[name] }) === null;
    const mistake = el("span.wrong", { role: "alert" }, "Give a whole number from 1.");
    const all = { ...bound(name), ...props, inputMode: "numeric", "aria-invalid": wrong };
    return field(title, wrong ? mistake : hint, "input", all);
  };
  const choices = Object.entries(CACHE_TYPES).map(([value, text]) => el("option", { value }, text));
  const body = () =>
    el(
      "form.options",
      { method: "dialog" },
      number("Context", "context", "The tokens that its requests share. Empty takes the most that fits.", {
        placeholder: "Automatic",
        autofocus: true,
      }),
      field("Cache type", "A smaller cache leaves room for a longer context.", "select", bound("kv_cache"), choices),
      number("Replicas", "replicas", "Copies that answer side by side, each on devices of its own."),
      el("div.verdict", { role: "status" }, fit && verdict(fit, { ...subject(), before: closeDialog })),
      el("div.actions", el("button.primary", { value: "load", disabled: !fit }, "Load")),
    );
  changed();
  const choice = await showDialog(`Load ${shortName(model)}`, body);
  cancel();
  if (choice === "load") load(subject());
}

/** The load route's options, or null if a number is mistyped. */
function parsed({ context, kv_cache, replicas }) {
  const whole = (text) => /^([1-9]\d{0,8}|[1-9]\d{0,2}(,\d{3})+)$/.test(text.trim()) && +text.replaceAll(",", "");
  const options = { context: context.trim() ? whole(context) : "auto", kv_cache, replicas: whole(replicas) };
  return options.context && options.replicas ? options : null;
}
