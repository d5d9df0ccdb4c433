// The pictures of the message that is being written: by paste, by drop or from a file.

import { el, redraw } from "../dom.js";
import { isBlind } from "../feed.js";
import { shortName } from "../format.js";
import { iconButton, notice } from "../widgets.js";
import * as history from "./history.js";
import * as pictures from "./pictures.js";
import { move, place } from "./place.js";

const MAX_ATTACHED = 8;

let queue = Promise.resolve(); // Files are read one at a time, so they keep their order.
let reading = 0;
let refusals = [];

export function isReading() {
  return reading > 0;
}

/** Hands the pictures over to a turn. */
export function takeAttached() {
  const ids = place.pictures;
  ids.forEach(pictures.save); // A copy of this tab may have removed them.
  refusals = [];
  move({ pictures: [] });
  return ids;
}

/** The handlers for the element that takes pictures. */
export const receiving = {
  onPaste(event) {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text along with it.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  },
  onDragOver(event) {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  },
  onDrop(event) {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  },
};

export function attachButton(disabled) {
  const onChange = ({ target }) => {
    attach(target.files);
    target.value = ""; // The same file can then be chosen again.
  };
  const choose = () => document.getElementById("files").click();
  return [
    iconButton("picture", "Add pictures", choose, { disabled }),
    el("input", { id: "files", type: "file", accept: "image/*", multiple: true, hidden: true, onChange }),
  ];
}

export function attached() {
  const item = (id, index) =>
    el(
      "li",
      { key: id },
      pictures.thumbnail(id, index),
      iconButton("close", `Remove picture ${index + 1}`, () => detach(id)),
    );
  const waiting = isReading() && el("li", el("span.thumbnail.pause", "Reading…"));
  return (place.pictures.length > 0 || waiting) && el("ul.pictures", place.pictures.map(item), waiting);
}

export function attachNotices(model) {
  const dismiss = () => {
    refusals = [];
    redraw();
  };
  const blind = model && place.pictures.length > 0 && isBlind(model);
  return [
    refusals.length > 0 && notice("bad", [...new Set(refusals)].join("\n"), iconButton("close", "Dismiss", dismiss)),
    blind && notice("busy", `${shortName(model)} can't see pictures. Choose a model that can, or remove them.`),
  ];
}

function attach(files) {
  refusals = [];
  for (const file of files) {
    reading++;
    queue = queue.then(() => attachOne(file));
  }
  redraw();
}

async function attachOne(file) {
  if (place.pictures.length >= MAX_ATTACHED) {
    refusals.push(`A message takes ${MAX_ATTACHED} pictures. Send the rest in the next one.`);
  } else {
    await pictures.add(file).then(
      (id) => move({ pictures: [...place.pictures, id] }),
      () => refusals.push(`${file.name} isn't a picture that this browser can read. Use PNG, JPEG or WebP.`),
    );
  }
  reading--;
  redraw();
}

function detach(id) {
  move({ pictures: place.pictures.filter((other) => other !== id) });
  history.release([id]);
  document.getElementById("message").focus();
  redraw();
}
