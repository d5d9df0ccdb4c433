// The cluster's latest state, polled from this node every second while the page is in view.

import { call } from "./api.js";
import { redraw } from "./dom.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 6000;

export const feed = { cluster: null, models: [], aliases: [], updatedAt: null, unreachable: false };

// Polls are numbered, so that a slow response can't replace a newer one.
let sent = 0;
let shown = 0;

export async function refresh() {
  const sequence = ++sent;
  const options = { signal: AbortSignal.timeout(TIMEOUT_MS) };
  const responses = ["", "/models", "/aliases"].map((path) => call(`v1/cluster${path}`, options));
  const update = await Promise.all(responses).then(
    ([cluster, { models }, { aliases }]) => ({ cluster, models, aliases, updatedAt: Date.now(), unreachable: false }),
    () => ({ unreachable: true }),
  );
  if (sequence < shown) return;
  shown = sequence;
  update.cluster?.placements.forEach(keepLastTiming);
  Object.assign(feed, update);
  redraw();
}

/** An idle head reports no timing, and the user often looks only after a response has ended. */
function keepLastTiming({ id, activity }) {
  const before = feed.cluster?.placements.find((placement) => placement.id === id)?.activity;
  if (!before || activity.stages_s.length) return;
  const { stages_s, links_s, queued_s } = before;
  Object.assign(activity, { stages_s, links_s, queued_s });
}

export async function poll(onUpdate) {
  for (;;) {
    if (!document.hidden) {
      await refresh();
      onUpdate();
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** The model that an alias stands for. Any other name is a model's own. */
export function target(name) {
  return feed.aliases.find((alias) => alias.name === name)?.model ?? name;
}

export function aliasesOf(model) {
  return feed.aliases.filter((alias) => alias.model === model).map(({ name }) => name);
}

export function placementsOf(model) {
  return feed.cluster.placements.filter((placement) => placement.model === target(model));
}

export function isStuck(model) {
  return Object.hasOwn(feed.cluster.stuck, target(model));
}

export function whyStuck(model) {
  return feed.cluster.stuck[target(model)];
}

export function embeds(model) {
  return feed.models.some((stored) => stored.name === target(model) && stored.embeds);
}

/** Whether the model is known to take no pictures. */
export function isBlind(model) {
  const copies = feed.models.filter((stored) => stored.name === target(model));
  return copies.length > 0 && copies.every((stored) => stored.sees_pictures === false);
}

/** What nodes may take in all, have taken, and could give another model. Devices can share a pool. */
export function pooledMemory() {
  const pools = feed.cluster.nodes.flatMap((node) => [
    ...new Map(node.devices.map((device) => [device.pool, device])).values(),
  ]);
  const sum = (field) => pools.reduce((total, pool) => total + pool[field], 0);
  return { total: sum("memory_bytes"), used: sum("used_bytes"), free: sum("free_bytes") };
}
