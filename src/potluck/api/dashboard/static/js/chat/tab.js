// The Chat tab: the list of chats, the current one, and the message box.

import { confirmed } from "../dialog.js";
import { el, redraw } from "../dom.js";
import { embeds, feed } from "../feed.js";
import { count, shortName } from "../format.js";
import { clipped, icon, iconButton, notice } from "../widgets.js";
import { discard, generate, stop, streamingTurn } from "./generate.js";
import * as history from "./history.js";
import { change, settings, showSettings } from "./settings.js";
import { transcript } from "./transcript.js";

let current = history.chats()[0]?.id ?? history.newId();
let typed = "";
let listing = false; // On a narrow screen, whether the list of chats covers the conversation.

export function chatTab() {
  const chats = history.chats();
  const chat = chats.find(({ id }) => id === current);
  const offered = choices();
  const model = offered.includes(settings.model) ? settings.model : offered[0];
  return el(
    "div.chat",
    { class: listing && "listing" },
    el("h1.unseen", "Chat"),
    sidebar(chats),
    toolbar(offered, model),
    el(
      "section.conversation",
      chat ? transcript(chat, model && (() => retry(model))) : welcome(model),
      el("div.below", storageNotices(), composer(model)),
    ),
  );
}

export function chatWith(model) {
  change({ model });
  open(history.newId());
  location.hash = "#chat";
}

/** The loaded models, then the stored ones, which a request would load. */
function choices() {
  const running = feed.cluster.placements.map(({ model }) => model);
  const stored = feed.models.map(({ name }) => name);
  return [...new Set([...running, ...stored])].filter((model) => !embeds(model));
}

function open(id) {
  current = id;
  listing = false;
  redraw();
  requestAnimationFrame(() => document.getElementById("message")?.focus());
}

function turns() {
  return history.chats().find(({ id }) => id === current)?.turns ?? [];
}

function retry(model) {
  if (streamingTurn(current)) return;
  const earlier = turns();
  const failed = earlier.pop();
  if (!failed.answer) history.forget([failed]);
  generate(current, earlier, model, failed.question);
}

function toolbar(offered, model) {
  const option = (name) => {
    const running = feed.cluster.placements.some((placement) => placement.model === name);
    const alike = offered.filter((other) => shortName(other) === shortName(name)).length > 1;
    const text = (alike ? name : shortName(name)) + (running ? "" : " (not loaded)");
    return el("option", { key: name, value: name }, text);
  };
  const onChange = ({ target }) => change({ model: target.value });
  const toggle = () => {
    listing = !listing;
    redraw();
  };
  return el(
    "div.toolbar",
    iconButton("history", "Chats", toggle, { class: "narrow", "aria-expanded": listing }),
    model && el("select", { "aria-label": "Model", value: model, onChange }, offered.map(option)),
    iconButton("settings", "Chat settings", showSettings),
  );
}

function welcome(model) {
  if (model) {
    const where = "It runs on your own machines, and this chat stays in this browser.";
    return el("div.empty", el("h2", `Ask ${shortName(model)}`), el("p.muted", where));
  }
  return el(
    "div.empty",
    el("h2", "There is no model to ask yet"),
    el("p.muted", "Load one that fits this cluster, then come back."),
    el("a.button.primary", { href: "#models" }, "Choose a model"),
  );
}

function storageNotices() {
  const { unsaved, unreadable } = history.problemCounts();
  const full =
    `This browser's storage is full or turned off, so ${count(unsaved, "answer")} will go ` +
    "when this tab closes. Delete an old chat to make room, or export them.";
  const foreign =
    `${count(unreadable, "saved answer")} can't be shown here, and will be left untouched. ` +
    "A newer Potluck may have written them: upgrade this node.";
  return [
    unsaved > 0 && notice("bad", full, exportButton()),
    unreadable > 0 && notice(null, foreign),
  ];
}

function composer(model) {
  const onSubmit = (event) => {
    event.preventDefault();
    if (!model || !typed.trim() || streamingTurn(current)) return;
    generate(current, turns(), model, typed.trim());
    typed = "";
    document.getElementById("message").value = "";
  };
  const onKeyDown = (event) => {
    if (event.key === "Escape") stop(current);
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) onSubmit(event);
  };
  const onInput = ({ target }) => (typed = target.value);
  const field = { id: "message", "aria-label": "Message", placeholder: "Message", rows: 1 };
  return el(
    "form.composer",
    { onSubmit },
    el("textarea", { ...field, value: typed, disabled: !model, onInput, onKeyDown }),
    streamingTurn(current)
      ? el("button", { type: "button", onClick: () => stop(current) }, "Stop")
      : el("button.primary", { type: "submit", disabled: !model }, "Send"),
  );
}

function sidebar(chats) {
  const item = (chat) =>
    el(
      "li",
      { key: chat.id },
      el(
        "button.plain",
        { "aria-current": chat.id === current, onClick: () => open(chat.id) },
        clipped(chat.title),
      ),
      iconButton("delete", `Delete the chat ${chat.title}`, () => remove(chat)),
    );
  return el(
    "aside.history",
    { "aria-label": "Chats" },
    el("button", { onClick: () => open(history.newId()) }, icon("add"), "New chat"),
    el("ul", chats.map(item)),
    el("footer.muted", "Kept in this browser", chats.length > 0 && exportButton()),
  );
}

function exportButton() {
  const onClick = () => {
    const href = URL.createObjectURL(new Blob([history.exported()], { type: "application/json" }));
    Object.assign(document.createElement("a"), { href, download: "potluck-chats.json" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return el("button.small", { onClick }, "Export");
}

async function remove({ id, title }) {
  if (!(await confirmed("Delete this chat?", `“${title}” will be gone for good.`, "Delete"))) return;
  const chat = history.chats().find((chat) => chat.id === id); // It may have grown meanwhile.
  if (chat) discard(chat);
}
