// Loading, unloading and deleting. Progress comes from the feed, whoever began the load.

import { ApiError, call, lines, throwUnreachable } from "../api.js";
import { confirmed } from "../dialog.js";
import { redraw } from "../dom.js";
import { refresh } from "../feed.js";
import { count, shortName, size } from "../format.js";

const actions = new Map(); // This page's latest action on each model, and any error.

export function actionOn(model) {
  return actions.get(model) ?? {};
}

export function load(model) {
  run(model, "Planning…", async () => {
    for await (const line of lines("v1/cluster/load", { body: { model } })) {
      const { type, error } = JSON.parse(line);
      if (type === "failed") throw new ApiError(error);
      if (type === "loaded") return;
    }
    throwUnreachable();
  });
}

export async function unload(model, requests) {
  const ending = requests ? ` It is answering ${count(requests, "request")} now.` : "";
  const text = `This frees its memory. What has been downloaded stays on disk.${ending}`;
  if (await confirmed(`Unload ${shortName(model)}?`, text, "Unload")) {
    run(model, "Unloading…", () => call("v1/cluster/unload", { body: { model } }));
  }
}

export async function remove(model, bytes) {
  const text =
    `This deletes what the machines have stored of it, up to ${size(bytes)}. ` +
    "One that is away deletes its part when it returns. " +
    "Your own files and the Hugging Face cache are left alone.";
  if (await confirmed(`Delete ${shortName(model)}?`, text, "Delete")) {
    run(model, "Deleting…", () => call("v1/cluster/remove", { body: { model } }));
  }
}

async function run(model, label, work) {
  const action = { label };
  actions.set(model, action); // This hides the error of a load that the action cancels.
  redraw();
  await work().catch((error) => (action.error = error.message));
  await refresh();
  action.label = null;
  redraw();
}
