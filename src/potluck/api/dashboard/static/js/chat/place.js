// This tab's chat, its model, and the text and pictures that haven't been sent. A reload keeps them.

import * as storage from "../storage.js";
import * as history from "./history.js";
import * as pictures from "./pictures.js";

const chat = history.chats()[0]?.id ?? history.newId();

export const place = { chat, typed: "", pictures: [], ...storage.read("tab") };

export function move(changes) {
  storage.write("tab", Object.assign(place, changes));
}

// A tab that closes leaves the pictures of its unsent message behind.
pictures.oldIds().then((ids) => history.release(ids.filter((id) => !place.pictures.includes(id))));
