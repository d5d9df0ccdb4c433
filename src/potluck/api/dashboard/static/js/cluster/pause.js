// Pausing and resuming a machine.

import { call } from "../api.js";
import { showDialog } from "../dialog.js";
import { el, redraw } from "../dom.js";
import { refresh } from "../feed.js";
import { field, notice, prose } from "../widgets.js";

const LENGTHS = [
  ["", "Until it is resumed"],
  [3600, "For an hour"],
  [3 * 3600, "For 3 hours"],
  [8 * 3600, "For 8 hours"],
];

const calls = new Map(); // This page's latest call for each node, by id: `busy`, or an `error`.

/** For a machine's card: why it is paused, and the buttons that change that. */
export function pauseControls(node) {
  const { busy, error } = calls.get(node.id) ?? {};
  const pause = { disabled: busy, "aria-label": `Pause ${node.name}`, onClick: () => askToPause(node) };
  return [
    node.paused && el("p.muted.paused", prose(node.paused)),
    error && notice("bad", error),
    el(
      "div.actions",
      node.devices.some((device) => !device.pause) && el("button.small", pause, "Pause"),
      node.paused && resumeButton(node, "Resume"),
    ),
  ];
}

export function resumeButton(node, text = `Resume ${node.name}`) {
  const props = { disabled: calls.get(node.id)?.busy, "aria-label": `Resume ${node.name}` };
  return el("button.small", { ...props, onClick: () => change("resume", node) }, text);
}

async function askToPause(node) {
  const chosen = { device: "", length: "" };
  const select = (title, name, choices) => {
    const props = { value: chosen[name], onInput: ({ target }) => (chosen[name] = target.value) };
    return field(title, "", "select", props, choices.map(([value, text]) => el("option", { value }, text)));
  };
  const devices = [["", "The whole machine"], ...node.devices.map(({ name }) => [name, `Only ${name}`])];
  const body = () =>
    el(
      "form.options",
      { method: "dialog" },
      el("p", "Its layers and jobs move to the other machines. A model that doesn't fit there stops."),
      node.devices.length > 1 && select("What", "device", devices),
      select("How long", "length", LENGTHS),
      el("div.actions", el("button.primary", { value: "pause" }, "Pause")),
    );
  if ((await showDialog(`Pause ${node.name}`, body)) !== "pause") return;
  change("pause", node, { device: chosen.device || null, for_s: +chosen.length || null });
}

async function change(route, { id }, more) {
  calls.set(id, { busy: true });
  redraw();
  const outcome = await call(`v1/cluster/${route}`, { body: { node: id, ...more } }).then(
    () => ({}),
    ({ message }) => ({ error: message }),
  );
  calls.set(id, outcome);
  await refresh();
}
