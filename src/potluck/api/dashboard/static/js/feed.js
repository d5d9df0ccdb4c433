// The latest that this node has said about the cluster, asked for every second while in view.

import { call } from "./api.js";
import { redraw } from "./dom.js";

const EVERY_MS = 1000;
const PATIENCE_MS = 6000;

export const feed = { cluster: null, models: [], heardAt: null, silent: false };

let asked = 0;
let shown = 0;

export async function refresh() {
  const turn = ++asked;
  const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
  const news = await Promise.all([call("v1/cluster", options), call("v1/cluster/models", options)])
    .then(([cluster, { models }]) => ({ cluster, models, heardAt: Date.now(), silent: false }))
    .catch(() => ({ silent: true }));
  if (turn < shown) return;
  shown = turn;
  news.cluster?.placements.forEach(keepLastLap);
  Object.assign(feed, news);
  redraw();
}

/** An idle head reports no times, and the user often looks only once the answer has ended. */
function keepLastLap({ id, activity }) {
  const before = feed.cluster?.placements.find((placement) => placement.id === id)?.activity;
  if (!before || activity.stages_s.length) return;
  const { stages_s, links_s, queued_s } = before;
  Object.assign(activity, { stages_s, links_s, queued_s });
}

export async function follow(onNews) {
  for (;;) {
    if (!document.hidden) {
      await refresh();
      onNews();
    }
    await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
  }
}

export function placementsOf(model) {
  return feed.cluster.placements.filter((placement) => placement.model === model);
}

export function isStuck(model) {
  return Object.hasOwn(feed.cluster.stuck, model);
}

export function embeds(model) {
  return feed.models.some((stored) => stored.name === model && stored.embeds);
}

/** What stages may take in all, and what they have taken. Devices can share a pool. */
export function pooledMemory() {
  const pools = feed.cluster.nodes.flatMap((node) => [
    ...new Map(node.devices.map((device) => [device.pool, device])).values(),
  ]);
  const sum = (field) => pools.reduce((total, pool) => total + pool[field], 0);
  return { total: sum("memory_bytes"), used: sum("used_bytes") };
}
