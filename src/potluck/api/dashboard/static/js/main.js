// The page around the tabs.

import { call, send } from "./api.js";
import { chatTab } from "./chat/tab.js";
import { clusterTab } from "./cluster/tab.js";
import { dialog, showDialog } from "./dialog.js";
import { el, mount, redraw } from "./dom.js";
import { feed, poll } from "./feed.js";
import { clock } from "./format.js";
import { addMachine } from "./invite.js";
import { jobsTab } from "./jobs/tab.js";
import { modelsTab, checkModels } from "./models/tab.js";
import { themeButton } from "./theme.js";
import { icon, iconButton, notice, prose } from "./widgets.js";

const TABS = [
  { hash: "#cluster", title: "Cluster", view: clusterTab },
  { hash: "#chat", title: "Chat", view: chatTab },
  { hash: "#models", title: "Models", view: modelsTab, whileOpen: checkModels },
  { hash: "#jobs", title: "Jobs", view: jobsTab },
];

let signedIn = false;

function openTab() {
  return TABS.find(({ hash }) => hash === location.hash) ?? TABS[0];
}

function page() {
  const tab = openTab();
  document.title = [tab.title, feed.cluster?.node, "Potluck"].filter(Boolean).join(" · ");
  return [
    header(tab),
    feed.unreachable && el("div.banner", unreachableNotice()),
    el("main", { key: tab.hash, class: feed.unreachable && "stale" }, feed.cluster && tab.view()),
    dialog(),
  ];
}

function header(open) {
  const link = (tab) => el("a", { href: tab.hash, "aria-current": tab === open }, tab.title);
  return el(
    "header.top",
    el("span.brand", el("img", { src: "dashboard/icon.svg", alt: "" }), "Potluck"),
    el("nav", { "aria-label": "Sections" }, TABS.map(link)),
    el(
      "div.actions",
      el("button", { onClick: addMachine }, icon("add"), "Add a machine"),
      themeButton(),
      signedIn && iconButton("leave", "Sign out", signOut),
    ),
  );
}

function unreachableNotice() {
  const what = feed.cluster
    ? `${feed.cluster.node} has stopped answering. This is its state at ${clock(feed.updatedAt)}.`
    : "This node doesn't answer.";
  const next = "Check `potluck up` there, or open another member's dashboard.";
  return notice("bad", `${what} ${next} This page keeps trying.`);
}

function signOut() {
  send("session", { method: "DELETE" }).then(
    () => location.reload(),
    ({ message }) => showDialog("You are still signed in", () => el("p", prose(message))),
  );
}

function updateOpenTab() {
  if (feed.cluster && !feed.unreachable) openTab().whileOpen?.();
  redraw();
}

addEventListener("hashchange", updateOpenTab);
mount(page);
poll(updateOpenTab);
call("session").then((session) => {
  signedIn = session.signed_in;
  redraw();
}, redraw);
