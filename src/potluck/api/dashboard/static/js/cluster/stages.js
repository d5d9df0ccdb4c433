// What the picture and the tables say about a placement and each of its stages.

import { feed } from "../feed.js";
import { size } from "../format.js";

export function linkBetween(sender, receiver) {
  return feed.cluster.links.find((link) => link.sender === sender && link.receiver === receiver);
}

/** Each stage, with its condition and the one-way delay to the next if that is elsewhere. */
export function stagesOf({ stages, state }) {
  const here = new Set(feed.cluster.nodes.map((node) => node.name));
  return stages.map((stage, index) => {
    const next = stages[(index + 1) % stages.length];
    const link = linkBetween(stage.node, next.node);
    const condition = here.has(stage.node) ? conditionOf(stage, state) : LOST;
    return { ...stage, ...condition, delay_s: link ? link.latency_ms / 1000 : null };
  });
}

export function statusOf({ state, recovering }) {
  if (state === "ready") return { text: "Ready", tone: "good" };
  if (state === "failed") return { text: "Stopped", tone: "bad" };
  return { text: recovering ? "Recovering" : "Loading", tone: "busy" };
}

const LOST = { lost: true, fraction: 0, phase: "lost" };

function conditionOf({ state, progress }, placementState) {
  if (state === "ready") return { fraction: 1 };
  if (placementState === "failed") return { fraction: 0, phase: "stopped" };
  const { phase = "waiting", done_bytes: done = 0, total_bytes: total = 0 } = progress ?? {};
  if (!total) return { fraction: 0, phase };
  const label = `${phase} ${Math.floor((100 * done) / total)}%`;
  return { fraction: done / total, phase: label, amount: `${size(done)} of ${size(total)}` };
}
