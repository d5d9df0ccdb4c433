// The "Add a machine" dialog. Its command holds the cluster's secret, so closing it removes that.

import { call } from "./api.js";
import { showDialog } from "./dialog.js";
import { el, redraw } from "./dom.js";
import { feed } from "./feed.js";
import { copyButton, notice } from "./widgets.js";

const LOOPBACK = /^(127\.|\[::1\]|localhost:)/;

export function addMachine() {
  const before = new Set(feed.cluster?.nodes.map((node) => node.id));
  let content = el("p.muted", "Asking this node…");
  call("v1/cluster/invitation", { method: "POST" })
    .then((lines) => (content = instructions(lines)))
    .catch((error) => (content = notice("busy", error.message)))
    .finally(redraw);
  showDialog("Add a machine", () => [content, arrivals(before)]);
}

function instructions({ command, install }) {
  const lines = [["With Potluck installed", command], ...Object.entries(install)];
  return [
    el("p", "Run one of these on the other machine. All but the first install Potluck too."),
    lines.map(([caption, line]) =>
      el(
        "figure.code",
        el("figcaption", caption, copyButton(line)),
        el("pre.wrapped", el("code", line)),
      ),
    ),
    el("p.muted", "They hold the cluster's secret. Whoever has it can join, so keep it private."),
  ];
}

function arrivals(before) {
  if (!feed.cluster) return null;
  const { nodes, addresses, advice } = feed.cluster;
  const joined = nodes.filter((node) => !before.has(node.id));
  if (joined.length) return joined.map((node) => notice("good", `${node.name} has joined.`));
  if (addresses.every((address) => LOOPBACK.test(address))) {
    const next = "Start it without `--bind` to let them.";
    return notice("busy", `This node listens on loopback, where other machines can't join. ${next}`);
  }
  return advice.length > 0 && el("details", el("summary", "If it doesn't appear"), advice.map(tip));
}

function tip(line) {
  return notice(null, line);
}
