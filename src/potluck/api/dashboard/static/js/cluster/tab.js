// The Cluster tab.

import { el } from "../dom.js";
import { feed, pooledMemory } from "../feed.js";
import { count, shortName, size } from "../format.js";
import { addMachine } from "../invite.js";
import { notice } from "../widgets.js";
import { tint } from "./colours.js";
import { events } from "./events.js";
import { machines } from "./machines.js";
import { placementCard } from "./placement.js";

export function clusterTab() {
  const { nodes, placements, stuck, advice } = feed.cluster;
  const { total, used } = pooledMemory();
  for (const { name } of nodes) tint(name); // In this order, every member's page agrees.
  const waiting = Object.entries(stuck).map(cantRun);
  return el(
    "div.sheet",
    el(
      "header.heading",
      el("h1", `${count(nodes.length, "machine")}, ${size(total)} pooled`),
      el("p.muted", used ? `${size(used)} in use` : "None of it in use"),
    ),
    waiting,
    placements.map(placementCard),
    placements.length + waiting.length === 0 && nothingLoaded(nodes.length === 1),
    el(
      "div.columns",
      el("section", el("h2", "Machines"), machines(), advice.length > 0 && tips(advice)),
      el("section", el("h2", "Events"), events()),
    ),
  );
}

function cantRun([model, why]) {
  const text = why.includes(model) ? why : `${shortName(model)} can't run. ${why}`;
  return notice("bad", text, el("a.button", { href: "#models" }, "Manage models"));
}

function nothingLoaded(alone) {
  return el(
    "div.card.empty",
    el("img", { src: "dashboard/icon.svg", alt: "" }),
    el("h2", "No model is loaded"),
    el(
      "p.muted",
      "Choose one, and its layers will be shared out here.",
      alone && " Each machine that you add makes room for a larger one.",
    ),
    el(
      "div.actions",
      el("a.button.primary", { href: "#models" }, "Choose a model"),
      alone && el("button", { onClick: addMachine }, "Add a second machine"),
    ),
  );
}

function tips(advice) {
  const lines = advice.map((line) => notice(null, line));
  return el("details", el("summary", "Is a machine missing?"), lines);
}
