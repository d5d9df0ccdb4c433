// The Cluster tab: the placements, the machines and the latest events.

import { el } from "../dom.js";
import { feed, isStuck, pooledMemory } from "../feed.js";
import { clock, count, duration, shortName, size } from "../format.js";
import { addMachine } from "../invite.js";
import { adviceButtons, failureNotice } from "../models/advice.js";
import { badge, clipped, machineName, meter, notice, prose, tint } from "../widgets.js";
import { pauseControls, resumeButton } from "./pause.js";
import { placementCard } from "./placement.js";
import { linkBetween } from "./stages.js";

const DEPARTED_SHOWN_MS = 15 * 60 * 1000;
const TONES = {
  joined: "good",
  ready: "good",
  recovering: "busy",
  left: "bad",
  lost: "bad",
  stuck: "bad",
};

export function clusterTab() {
  const { nodes, placements, stuck, advice } = feed.cluster;
  const { total, used } = pooledMemory();
  for (const { name } of nodes) tint(name); // Every member's page then has the same colours.
  const waiting = Object.entries(stuck).map(cantRun);
  return el(
    "div.sheet",
    el(
      "header.heading",
      el("h1", `${count(nodes.length, "machine")}, ${size(total)} pooled`),
      el("p.muted", used ? `${size(used)} in use` : "None of it in use"),
    ),
    waiting,
    placements.filter(({ model, state }) => state !== "failed" || !isStuck(model)).map(placementCard),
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
  const manage = el("a.button", { href: "#models" }, "Manage models");
  const resume = feed.cluster.nodes.filter(({ paused }) => paused).map((node) => resumeButton(node));
  return [notice("bad", text, resume, manage, adviceButtons(why, { model })), failureNotice(model)];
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

/** A card for each member, and for each machine that left recently. */
function machines() {
  return el("ul.machines", feed.cluster.nodes.map(present), departures().map(absent));
}

function present(node) {
  const { id, name, devices, leaving, paused } = node;
  const { placements } = feed.cluster;
  const used = placements.some(({ stages }) => stages.some((stage) => stage.node === name));
  const unused = placements.length > 0 && !used && badge("Unused");
  const status = leaving || paused ? badge(leaving ? "Leaving" : "Paused", "busy") : unused;
  return el(
    "li.card.machine.tinted",
    { key: id, style: tint(name) },
    el("header", el("span.dot"), machineName(name, "h3"), status),
    el("p.muted", distance(name)),
    devices.length ? devices.map(device) : el("p.muted", "Offers no device."),
    !leaving && pauseControls(node),
  );
}

function distance(name) {
  if (name === feed.cluster.node) return "Serves this page";
  const link = linkBetween(feed.cluster.node, name);
  if (!link) return "No link measured yet";
  return `${duration(link.latency_ms / 1000)} away · ${Math.round(link.bytes_per_s / 125e3).toLocaleString("en")} Mbit/s`;
}

function device({ name, description, memory_bytes, used_bytes, pause }) {
  const use = used_bytes ? `${size(used_bytes)} of ` : "";
  return el(
    "div.device",
    el("strong", name),
    el("span", pause ? "Paused" : [use + size(memory_bytes), !used_bytes && " free"]),
    meter(used_bytes / memory_bytes, `Memory in use on ${name}`),
    clipped(description, "small"),
  );
}

function departures() {
  const { events, nodes } = feed.cluster;
  const left = events.filter((e) => e.kind === "left" && Date.now() - 1000 * e.at < DEPARTED_SHOWN_MS);
  const latest = new Map(left.map((event) => [event.subject, event]));
  for (const { name } of nodes) latest.delete(name);
  return [...latest.values()];
}

function absent({ subject, at }) {
  return el(
    "li.card.machine.gone",
    { key: subject },
    el("header", el("span.dot"), machineName(subject, "h3"), badge("Gone", "bad")),
    el("p.muted", `Last seen at ${clock(1000 * at)}`),
    el("p.muted", "Wake it, or run ", el("code", "potluck up"), " on it, and it will rejoin."),
  );
}

function abridged(kind, subject, text) {
  const ofMachine = kind === "joined" || kind === "left";
  return ofMachine ? text : text.split(subject).join(shortName(subject));
}

function events() {
  const latest = feed.cluster.events.toReversed();
  const item = ({ at, kind, subject, text }) =>
    el(
      "li",
      { key: `${at} ${text}`, class: TONES[kind] },
      el("time", clock(1000 * at)),
      el("p", { title: text }, prose(abridged(kind, subject, text))),
    );
  return el(
    "div.card.events",
    { role: "log", "aria-label": "Events", tabIndex: 0 },
    latest.length === 0 && el("p.muted", "Machines and models that come and go will show here."),
    el("ol", latest.map(item)),
  );
}
