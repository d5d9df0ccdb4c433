// The pictures of chats. They are kept in IndexedDB, and a turn has only their ids, so they never
// take the little room that local storage has for text. One that is refused stays in memory.

import { showDialog } from "../dialog.js";
import { el, redraw } from "../dom.js";

const DATABASE = "potluck.pictures";
const VERSION = 1;
const STORE = "pictures";
const LONGEST_SIDE = 2048;
const MAX_BYTES = 2 ** 20; // Every request repeats the chat's pictures.
const ABANDONED_MS = 7 * 24 * 3600 * 1000;

const blobs = new Map(); // By id, a promise of the picture, or of nothing if it is gone.
const urls = new Map(); // By id. It is undefined while the picture is read, and null if it is gone.
const unsaved = new Set();
let database;

/** Returns the new picture's id. Fails if the browser can't decode the file. */
export async function add(file) {
  const blob = await scaled(file);
  const id = `${Date.now()}-${crypto.getRandomValues(new Uint32Array(1))[0]}`;
  blobs.set(id, Promise.resolve(blob));
  await save(id);
  return id;
}

export function read(id) {
  if (!blobs.has(id)) blobs.set(id, transact("readonly", (store) => store.get(id)).catch(() => null));
  return blobs.get(id);
}

export async function save(id) {
  const blob = await read(id);
  if (!blob || !blobs.has(id)) return;
  await transact("readwrite", (store) => store.put(blob, id)).then(
    () => unsaved.delete(id),
    () => unsaved.add(id),
  );
  redraw();
}

export async function remove(ids) {
  if (!ids.length) return;
  for (const id of ids) {
    URL.revokeObjectURL(urls.get(id));
    for (const each of [blobs, urls, unsaved]) each.delete(id);
  }
  await transact("readwrite", (store) => ids.map((id) => store.delete(id))[0]).catch(redraw);
  unsaved.forEach(save);
}

/** The ids of old pictures. Any other may belong to a message that another tab hasn't sent yet. */
export async function oldIds() {
  const ids = await transact("readonly", (store) => store.getAllKeys()).catch(() => []);
  return ids.filter((id) => Date.now() - parseInt(id) > ABANDONED_MS);
}

export function unsavedCount() {
  return unsaved.size;
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** A small picture that a click enlarges. */
export function thumbnail(id, index) {
  if (!urls.has(id)) {
    urls.set(id, undefined);
    read(id).then((blob) => {
      if (urls.has(id)) urls.set(id, blob ? URL.createObjectURL(blob) : null);
      redraw();
    });
  }
  const [src, alt] = [urls.get(id), `Picture ${index + 1}`];
  if (!src) return el("span.thumbnail.muted", src === null && "Picture not kept");
  const onClick = () => showDialog(alt, () => el("img.enlarged", { src, alt }));
  return el("button.thumbnail", { type: "button", onClick }, el("img", { src, alt }));
}

/** Upright, on white and without its metadata. It is a PNG if that is small, which keeps text sharp. */
async function scaled(file) {
  const bitmap = await createImageBitmap(file);
  try {
    for (let scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height)); ; scale *= 0.75) {
      const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.round(side * scale) || 1);
      const canvas = new OffscreenCanvas(width, height);
      const context = canvas.getContext("2d");
      Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
      context.fillRect(0, 0, width, height);
      context.drawImage(bitmap, 0, 0, width, height);
      for (const type of file.type === "image/jpeg" ? [file.type] : ["image/png", "image/jpeg"]) {
        const blob = await canvas.convertToBlob({ type, quality: 0.9 });
        if (blob.size <= MAX_BYTES) return blob;
      }
    }
  } finally {
    bitmap.close();
  }
}

/** Resolves to the result of the request that `work` returns, once its transaction has ended. */
async function transact(mode, work) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open(DATABASE, VERSION); // It refuses a database of a newer version.
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      opening.result.onversionchange = () => opening.result.close();
      resolve(opening.result);
    };
  });
  const transaction = (await database).transaction(STORE, mode);
  const request = work(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}
