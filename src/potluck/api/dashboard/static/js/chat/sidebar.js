// The list of chats.

import { confirmed } from "../dialog.js";
import { el } from "../dom.js";
import { clipped, icon, iconButton } from "../widgets.js";
import { discard } from "./answer.js";
import * as history from "./history.js";

export function sidebar(chats, current, open) {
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

export function exportButton() {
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
