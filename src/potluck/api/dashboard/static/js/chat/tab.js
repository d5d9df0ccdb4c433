// The Chat tab: the list of chats, the current one, and the message box.

import { confirmed, showDialog } from "../dialog.js";
import { el, redraw } from "../dom.js";
import { aliasesOf, embeds, feed, placementsOf } from "../feed.js";
import { count, shortName } from "../format.js";
import { clipped, icon, iconButton, notice } from "../widgets.js";
import { attachButton, attached, attachNotices, isReading, receiving, takeAttached } from "./attach.js";
import { discard, generate, stop, streamingTurn } from "./generate.js";
import * as history from "./history.js";
import { unsavedCount } from "./pictures.js";
import { move, place } from "./place.js";
import { change, settings, showSettings } from "./settings.js";
import { transcript } from "./transcript.js";

const DOUBLE_CLICK_MS = 500;

let sentAt = -Infinity;
let listing = false; // On a narrow screen, whether the list of chats covers the conversation.

export function chatTab() {
  const chats = history.chats();
  const chat = chats.find(({ id }) => id === place.chat);
  const offered = choices();
  const model = [place.model, chat?.turns.at(-1).model, settings.model, offered[0]].find((name) =>
    offered.includes(name),
  );
  return el(
    "div.chat",
    { class: listing && "listing", ...receiving },
    el("h1.unseen", "Chat"),
    sidebar(chats),
    toolbar(offered, model),
    el(
      "section.conversation",
      chat ? transcript(chat, turnActions(model)) : welcome(model),
      el("div.below", storageNotices(), attachNotices(model), composer(model)),
    ),
  );
}

export function chatWith(model) {
  change({ model });
  open(history.newId());
  location.hash = "#chat";
}

/** The loaded models, then the stored ones, which a request would load. Aliases follow their model. */
function choices() {
  const running = feed.cluster.placements.map(({ model }) => model);
  const stored = feed.models.map(({ name }) => name);
  const models = [...new Set([...running, ...stored])].filter((model) => !embeds(model));
  return [...new Set(models.flatMap((model) => [model, ...aliasesOf(model)]))];
}

addEventListener("keydown", ({ key, isComposing }) => {
  const elsewhere = location.hash !== "#chat" || document.querySelector("dialog[open]");
  if (key === "Escape" && !isComposing && !elsewhere) stop(place.chat);
});

function open(id) {
  move({ chat: id, model: null });
  listing = false;
  redraw();
  requestAnimationFrame(() => document.getElementById("message")?.focus());
}

function turns(chat) {
  return history.chats().find(({ id }) => id === chat)?.turns ?? [];
}

function turnActions(model) {
  const remove = async (turn) => {
    const text = "The question and its answer will be gone for good.";
    if (await confirmed("Delete this turn?", text, "Delete")) history.forget([turn]);
  };
  if (!model) return { remove };
  const retry = (turn, chosen = model) => askAgain(turn, chosen, turn.question);
  return { remove, retry, edit: (turn) => edit(turn, model) };
}

/** The turns after it answered what is replaced, so they go. */
async function askAgain(turn, model, question) {
  if (!turns(turn.chat).some(({ id }) => id === turn.id)) return; // It was deleted while its model loaded.
  const later = () => turns(turn.chat).filter(({ at }) => at > turn.at);
  const text = `This deletes the ${count(later().length, "turn")} after it.`;
  if (later().length && !(await confirmed("Answer again from here?", text, "Answer again"))) return;
  if (streamingTurn(turn.chat)) return;
  const earlier = turns(turn.chat).filter(({ at }) => at < turn.at);
  generate(turn.chat, earlier, model, { question, pictures: turn.pictures }, [turn, ...later()]);
}

async function edit(turn, model) {
  let { question } = turn;
  const onInput = ({ target }) => (question = target.value);
  const body = () =>
    el(
      "form.edit",
      { method: "dialog" },
      el("textarea", { "aria-label": "Question", rows: 6, autofocus: true, value: question, onInput }),
      el("div.actions", el("button.primary", { value: "send" }, "Send again")),
    );
  const choice = await showDialog("Edit the question", body);
  if (choice === "send" && (question.trim() || turn.pictures)) askAgain(turn, model, question.trim());
}

function toolbar(offered, model) {
  const option = (name) => {
    const running = placementsOf(name).length > 0;
    const alike = offered.filter((other) => shortName(other) === shortName(name)).length > 1;
    const text = (alike ? name : shortName(name)) + (running ? "" : " (not loaded)");
    return el("option", { key: name, value: name }, text);
  };
  const onChange = ({ target }) => {
    move({ model: target.value });
    change({ model: target.value });
  };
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
  const noPictures =
    `This browser won't store ${count(unsavedCount(), "picture")}, which will go when this tab ` +
    "closes. The text is kept. Delete an old chat to make room, or export them.";
  const foreign =
    `${count(unreadable, "saved answer")} can't be shown here, and will be left untouched. ` +
    "A newer Potluck may have written them: upgrade this node.";
  return [
    unsaved > 0 && notice("bad", full, exportButton()),
    unsavedCount() > 0 && notice("bad", noPictures, exportButton()),
    unreadable > 0 && notice(null, foreign),
  ];
}

function composer(model) {
  const onSubmit = (event) => {
    event.preventDefault();
    const question = place.typed.trim();
    if (!model || !(question || place.pictures.length) || isReading() || streamingTurn(place.chat)) return;
    generate(place.chat, turns(place.chat), model, { question, pictures: takeAttached() });
    move({ typed: "", model });
    sentAt = event.timeStamp;
    document.getElementById("message").value = "";
  };
  const onKeyDown = (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) onSubmit(event);
  };
  const onInput = ({ target }) => move({ typed: target.value });
  // Stop takes the place of Send, so the second click of a double one would land on it.
  const onStop = ({ detail, timeStamp }) =>
    (detail < 2 || timeStamp - sentAt > DOUBLE_CLICK_MS) && stop(place.chat);
  const field = { id: "message", "aria-label": "Message", placeholder: "Message", rows: 1 };
  return el(
    "form.composer",
    { onSubmit },
    attached(),
    attachButton(!model),
    el("textarea", { ...field, value: place.typed, disabled: !model, onInput, onKeyDown }),
    streamingTurn(place.chat)
      ? el("button", { type: "button", onClick: onStop }, "Stop")
      : el("button.primary", { type: "submit", disabled: !model || isReading() }, "Send"),
  );
}

function sidebar(chats) {
  const item = (chat) =>
    el(
      "li",
      { key: chat.id },
      el(
        "button.plain",
        { "aria-current": chat.id === place.chat, onClick: () => open(chat.id) },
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
  const onClick = async () => {
    const href = URL.createObjectURL(new Blob([await history.exported()], { type: "application/json" }));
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
