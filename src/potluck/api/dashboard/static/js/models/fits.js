// Whether each model fits, by asking the planner: one at a time, since each may read from the hub.

import { call } from "../api.js";
import { redraw } from "../dom.js";
import { feed } from "../feed.js";

const verdicts = new Map(); // Each model's proposal or error, and the cluster that it was for.
const checking = new Set();
let checkingAll = false;
let outage = null;

export function fitOf(name) {
  return { ...verdicts.get(name), checking: checking.has(name) };
}

/** The error that paused checks against the hub, if any. */
export function hubOutage() {
  return outage;
}

export function tryHubAgain() {
  outage = null;
  for (const [name, { error }] of verdicts) if (error) verdicts.delete(name);
  redraw();
}

export async function check(name) {
  if (checking.has(name)) return;
  const cluster = fingerprint();
  checking.add(name);
  redraw();
  const verdict = await call("v1/cluster/plan", { body: { model: name } }).then(
    (proposal) => ({ proposal }),
    (error) => ({ error }),
  );
  // If the node was unreachable, the model is checked again later.
  verdicts.set(name, { ...verdict, cluster: verdict.error?.code === "unreachable" ? null : cluster });
  checking.delete(name);
  redraw();
}

/** Checks what `wanted()` lists and has no verdict for the cluster as it is now. */
export async function checkAll(wanted) {
  if (checkingAll) return;
  checkingAll = true;
  const tried = new Set();
  const due = ({ name, stored }) =>
    (stored || !outage) && !tried.has(name) && verdicts.get(name)?.cluster !== fingerprint();
  for (let next; (next = wanted().find(due)); ) {
    tried.add(next.name);
    await check(next.name);
    if (!next.stored && fitOf(next.name).error?.code === "unavailable") {
      outage = fitOf(next.name).error.message;
      verdicts.delete(next.name);
    }
  }
  checkingAll = false;
}

function fingerprint() {
  const { nodes, links, placements } = feed.cluster;
  return [links.length, ...[...nodes, ...placements].map(({ id }) => id)].join();
}
