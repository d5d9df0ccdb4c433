// Loading, unloading and deleting. Progress comes from the feed, whoever began the load.

import { ApiError, call, lines, throwUnreachable } from "../api.js";
import { confirmed } from "../dialog.js";
import { redraw } from "../dom.js";
import { placementsOf, refresh } from "../feed.js";
import { count, shortName, size } from "../format.js";

const actions = new Map(); // This page's latest action on each model or turn, and any error.

export function actionOn(key) {
  return actions.get(key) ?? {};
}

/** What a model runs with, to keep when one option changes. The node remembers the context. */
export function runningOptions(model) {
  const placements = placementsOf(model);
  if (!placements.length) return {};
  const ready = placements.filter(({ state }) => state === "ready");
  return { kv_cache: placements[0].kv_cache, replicas: ready.length || 1 };
}

/** `subject` is as `adviceButtons` describes it. */
export async function load(subject) {
  const { model, options, after } = subject;
  const loaded = await run(subject, "Planning…", async (action) => {
    for await (const line of lines("v1/cluster/load", { body: { model, ...options } })) {
      const { type, error } = JSON.parse(line);
      if (type === "failed") throw new ApiError(error);
      if (type === "loaded") return;
      action.label = `Loading ${shortName(model)}…`;
    }
    throwUnreachable();
  });
  if (loaded) after?.(model);
}

export async function unload(model) {
  if (await mayUnload([model])) run({ model }, "Unloading…", () => unloadNow(model));
}

/** Unloads other models, and asks first only if that would end requests. Returns whether it did. */
export async function makeRoom(models, subject) {
  if (requestsOf(models) && !(await mayUnload(models))) return false;
  return run(subject, "Unloading…", () => Promise.all(models.map(unloadNow)));
}

function unloadNow(model) {
  return call("v1/cluster/unload", { body: { model } });
}

function requestsOf(models) {
  return models.flatMap(placementsOf).reduce((sum, { requests }) => sum + requests, 0);
}

function mayUnload(models) {
  const requests = requestsOf(models);
  const ending = requests ? ` It is answering ${count(requests, "request")} now.` : "";
  const text = `This frees its memory. What has been downloaded stays on disk.${ending}`;
  return confirmed(`Unload ${models.map(shortName).join(" and ")}?`, text, "Unload");
}

export async function remove(model, bytes) {
  const text =
    `This deletes what the machines have stored of it, up to ${size(bytes)}. ` +
    "One that is away deletes its part when it returns. " +
    "Your own files and the Hugging Face cache are left alone.";
  if (await confirmed(`Delete ${shortName(model)}?`, text, "Delete")) {
    const after = () => run({ model, after }, "Deleting…", () => call("v1/cluster/remove", { body: { model } }));
    after();
  }
}

/** Returns whether it worked. */
async function run(subject, label, work) {
  const action = { label, subject };
  actions.set(subject.key ?? subject.model, action); // This hides the error of a load that it cancels.
  redraw();
  await work(action).catch((error) => (action.error = error.message));
  await refresh();
  action.label = null;
  redraw();
  return !action.error;
}
