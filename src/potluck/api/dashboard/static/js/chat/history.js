// Chats, kept in this browser.
//
// Each turn (a question and its answer) is a record of its own, written only by the tab that
// asked. So two tabs never overwrite each other, even in one chat. A turn that the storage
// refuses stays in memory, and is offered again whenever something is deleted.

import { redraw } from "../dom.js";
import * as storage from "../storage.js";
import * as pictures from "./pictures.js";

const KIND = "turn.";
const TEXTS = ["id", "chat", "model", "question", "answer", "reasoning"];

const turns = new Map();
const unsaved = new Set();
const unreadable = new Set();

export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** Newest first, each with its turns in order. */
export function chats() {
  const ordered = [...turns.values()].sort((a, b) => a.at - b.at);
  return [...Map.groupBy(ordered, (turn) => turn.chat)]
    .map(([id, turns]) => ({ id, turns, title: turns[0].question.slice(0, 80) || "Picture" }))
    .sort((a, b) => b.turns.at(-1).at - a.turns.at(-1).at);
}

export function save(turn) {
  turns.set(turn.id, turn);
  if (storage.write(KIND + turn.id, turn)) unsaved.delete(turn.id);
  else unsaved.add(turn.id);
  redraw();
}

/** Shows it in this tab, and leaves what is stored as it is. */
export function show(turn) {
  turns.set(turn.id, turn);
  redraw();
}

export function forget(gone) {
  for (const { id } of gone) {
    turns.delete(id);
    unsaved.delete(id);
    storage.remove(KIND + id);
  }
  release(gone.flatMap(picturesOf));
  saveAgain();
}

/** The ids of its pictures. A turn without any has no such field. */
export function picturesOf(turn) {
  return Array.isArray(turn.pictures) ? turn.pictures : [];
}

/** Deletes those of the pictures that no turn has. A turn that can't be read may have any. */
export function release(ids) {
  const used = new Set([...turns.values()].flatMap(picturesOf));
  if (!unreadable.size) pictures.remove(ids.filter((id) => !used.has(id)));
}

export function problemCounts() {
  return { unsaved: unsaved.size, unreadable: unreadable.size };
}

export async function exported() {
  const files = {};
  for (const id of [...turns.values()].flatMap(picturesOf)) {
    const blob = await pictures.read(id);
    if (blob) files[id] = await pictures.dataUrl(blob);
  }
  return JSON.stringify(storage.versioned("export", { chats: chats(), pictures: files }), null, 2);
}

function saveAgain() {
  for (const id of unsaved) save(turns.get(id));
  redraw();
}

function load(name) {
  if (!name.startsWith(KIND)) return;
  const [id, record] = [name.slice(KIND.length), storage.read(name)];
  const valid = record?.id === id && TEXTS.every((field) => typeof record[field] === "string");
  if (valid || record === null) unreadable.delete(id);
  else unreadable.add(id);
  if (unsaved.has(id)) return;
  if (valid) turns.set(id, record);
  else turns.delete(id);
}

storage.names().forEach(load);

addEventListener("storage", ({ key, newValue }) => {
  if (key === null) for (const id of [...turns.keys(), ...unreadable]) load(KIND + id);
  else if (key.startsWith(storage.PREFIX)) load(key.slice(storage.PREFIX.length));
  if (newValue === null) saveAgain();
  redraw();
});

addEventListener("beforeunload", (event) => {
  if (unsaved.size || pictures.unsavedCount()) event.preventDefault();
});
