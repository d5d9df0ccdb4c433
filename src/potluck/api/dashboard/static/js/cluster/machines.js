// A card for each machine that is here, and for each that has lately gone.

import { el } from "../dom.js";
import { feed } from "../feed.js";
import { clock, duration, size } from "../format.js";
import { badge, clipped, machineName, meter } from "../widgets.js";
import { tint } from "./colours.js";
import { linkBetween } from "./stages.js";

const MISSED_FOR_MS = 15 * 60 * 1000;

export function machines() {
  return el("ul.machines", feed.cluster.nodes.map(present), departures().map(absent));
}

function present({ id, name, devices, leaving }) {
  const { placements } = feed.cluster;
  const used = placements.some(({ stages }) => stages.some((stage) => stage.node === name));
  const unused = placements.length > 0 && !used && badge("Unused");
  const status = leaving ? badge("Leaving", "busy") : unused;
  return el(
    "li.card.machine.tinted",
    { key: id, style: tint(name) },
    el("header", el("span.dot"), machineName(name, "h3"), status),
    el("p.muted", distance(name)),
    devices.length ? devices.map(device) : el("p.muted", "Offers no device."),
  );
}

function distance(name) {
  if (name === feed.cluster.node) return "Serves this page";
  const link = linkBetween(feed.cluster.node, name);
  if (!link) return "No link measured yet";
  return `${duration(link.latency_ms / 1000)} away · ${Math.round(link.bytes_per_s / 125e3).toLocaleString("en")} Mbit/s`;
}

function device({ name, description, memory_bytes, used_bytes }) {
  const use = used_bytes ? `${size(used_bytes)} of ` : "";
  return el(
    "div.device",
    el("strong", name),
    el("span", use + size(memory_bytes), !used_bytes && " free"),
    meter(used_bytes / memory_bytes, `Memory in use on ${name}`),
    clipped(description, "small"),
  );
}

function departures() {
  const { events, nodes } = feed.cluster;
  const left = events.filter((e) => e.kind === "left" && Date.now() - 1000 * e.at < MISSED_FOR_MS);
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
