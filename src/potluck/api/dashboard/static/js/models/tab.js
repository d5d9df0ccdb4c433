// The Models tab. Nothing reaches the hub before it is opened.

import { call } from "../api.js";
import { el, redraw } from "../dom.js";
import { feed, pooledMemory } from "../feed.js";
import { count, size } from "../format.js";
import { notice } from "../widgets.js";
import { check, hubOutage, checkAll, tryHubAgain } from "./fits.js";
import { isActive, modelRow } from "./row.js";

let catalogue = null;
let named = null; // This is the name that the user last looked up.

/** Called every second while the tab is open. */
export async function checkModels() {
  catalogue ??= await call("v1/cluster/catalogue").then(({ models }) => models, redraw);
  redraw();
  await checkAll(() => {
    if (location.hash !== "#models") return [];
    const all = [...ours(), ...(named ? [{ name: named, stored: true }] : []), ...(catalogue ?? [])];
    return all.filter(({ name }) => !isActive(name));
  });
}

export function modelsTab() {
  const machines = count(feed.cluster.nodes.length, "machine");
  const list = (models) => el("ul.card.models", models.map(modelRow));
  const none = el("p.muted", "None yet. Load one from the catalogue, or name any other.");
  return el(
    "div.sheet",
    el(
      "header.heading",
      el("h1", "Models"),
      el("p.muted", `${size(pooledMemory().free)} free on ${machines}`),
    ),
    el("section", lookUp(), named && list([{ name: named }])),
    el("section", el("h2", "On this cluster"), ours().length ? list(ours()) : none),
    el("section", el("h2", "Catalogue"), hubOutage() && outage(), catalogue && list(catalogue)),
  );
}

function ours() {
  const { placements, stuck } = feed.cluster;
  const names = [...feed.models.map((m) => m.name), ...placements.map((p) => p.model)];
  const distinct = [...new Set([...names, ...Object.keys(stuck)])].sort();
  return distinct.map((name) => ({ name, stored: true }));
}

function lookUp() {
  const onSubmit = async (event) => {
    event.preventDefault();
    const model = (named = event.target.elements.model.value.trim() || null);
    if (!model) return redraw();
    // The row follows its model by the full name. If there is none, the check says why.
    const full = await call("v1/cluster/name", { body: { model } }).catch(() => ({ model }));
    if (named === model) check((named = full.model));
    redraw();
  };
  return el(
    "form.look-up",
    { onSubmit },
    el("input", {
      name: "model",
      "aria-label": "Model name",
      placeholder: "From Ollama or Hugging Face: llama3.2:3b, org/repo or org/repo:Q4_K_M",
      autocapitalize: "off",
      autocomplete: "off",
      spellcheck: false,
      required: true,
    }),
    el("button", "Does it fit?"),
  );
}

function outage() {
  const text = `The catalogue can't be checked now. ${hubOutage()} Models on this cluster still work.`;
  return notice("busy", text, el("button", { onClick: tryHubAgain }, "Try again"));
}
