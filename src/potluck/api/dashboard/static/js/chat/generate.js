// Sends a chat request, and fills in its turn as the response streams.

import { ApiError, lines, throwUnreachable } from "../api.js";
import { redraw } from "../dom.js";
import { isBlind } from "../feed.js";
import * as history from "./history.js";
import { dataUrl, read } from "./pictures.js";
import { settings } from "./settings.js";

const SAVE_EVERY_MS = 1000;
const DISCARDED = new DOMException("The chat was deleted.", "AbortError");

// A reload breaks a request off, so a lost connection counts only if the page outlasts this.
const LEAVING_MS = 500;

// A request has the newest pictures that keep within a node's limits. Base64 adds a third.
const MAX_PICTURES = 64;
const MAX_PICTURE_BYTES = 10 * 2 ** 20;
const LEFT_OUT = "[A picture was left out here.]\n";

const running = new Map(); // Each chat's streaming turn and its AbortController, by the chat's id.

export function streamingTurn(chat) {
  return running.get(chat)?.turn;
}

export function stop(chat) {
  running.get(chat)?.controller.abort();
}

/** The new turn takes the place of those in `old`, but only once it has some text. */
export async function generate(chat, earlier, model, { question, pictures }, old = []) {
  const [replaced, ...later] = old;
  const at = replaced?.at ?? Math.max(Date.now(), (earlier.at(-1)?.at ?? 0) + 1);
  const turn = { id: replaced?.id ?? history.newId(), chat, at, model, question, answer: "", reasoning: "" };
  if (pictures?.length) turn.pictures = pictures;
  const controller = new AbortController();
  const isSpared = () => !turn.tokens && old.some(({ answer }) => answer);
  const save = () => {
    if (controller.signal.reason === DISCARDED) return;
    if (isSpared()) return history.show(turn);
    history.forget(later.splice(0));
    history.save(turn);
  };
  const saving = setInterval(save, SAVE_EVERY_MS);
  running.set(chat, { turn, controller });
  addEventListener("pagehide", save);
  save();
  try {
    await stream(turn, await request(earlier, turn), controller.signal);
  } catch (error) {
    if (error.code === "unreachable") await new Promise((done) => setTimeout(done, LEAVING_MS));
    if (controller.signal.aborted) turn.end = "stopped";
    else Object.assign(turn, { end: "failed", error: error.message });
  }
  clearInterval(saving);
  removeEventListener("pagehide", save);
  running.delete(chat);
  save();
  if (isSpared() && controller.signal.reason !== DISCARDED) {
    history.show({ ...replaced, notice: turn.error, noticeModel: model });
  }
}

export function discard(chat) {
  running.get(chat.id)?.controller.abort(DISCARDED);
  history.forget(chat.turns);
}

async function request(earlier, turn) {
  const { system, temperature, top_p, max_tokens } = settings;
  // Many templates insist that roles alternate, so a question whose answer failed is left out.
  const past = earlier.filter(({ answer, error }) => answer && !error);
  // A chat that began with pictures can go on with a model that takes none.
  const seen = isBlind(turn.model) ? past.filter(({ model }) => model === turn.model) : past;
  const urls = await pictureUrls([...seen, turn].flatMap(history.picturesOf));
  const messages = [
    ...(system ? [{ role: "system", content: system.toWellFormed() }] : []),
    ...past.flatMap((each) => [asked(each, urls), { role: "assistant", content: each.answer.toWellFormed() }]),
    asked(turn, urls),
  ];
  const sampling = Object.entries({ temperature, top_p, max_tokens }).filter(([, value]) => value !== null);
  const streamed = { stream: true, stream_options: { include_usage: true } };
  return { model: turn.model, messages, ...Object.fromEntries(sampling), truncation: "auto", ...streamed };
}

async function pictureUrls(ids) {
  const urls = new Map();
  let bytes = 0;
  for (const id of ids.slice(-MAX_PICTURES).reverse()) {
    const blob = await read(id);
    bytes += blob?.size ?? 0;
    if (bytes > MAX_PICTURE_BYTES) break;
    if (blob) urls.set(id, await dataUrl(blob));
  }
  return urls;
}

function asked(turn, urls) {
  const ids = history.picturesOf(turn);
  const sent = ids.filter((id) => urls.has(id));
  const text = LEFT_OUT.repeat(ids.length - sent.length) + turn.question.toWellFormed();
  const parts = sent.map((id) => ({ type: "image_url", image_url: { url: urls.get(id) } }));
  if (!parts.length) return { role: "user", content: text };
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

async function stream(turn, body, signal) {
  const sentAt = performance.now();
  let first, last;
  for await (const line of lines("v1/chat/completions", { body, signal })) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue; // Anything else is a keep-alive.
    const { error, choices, usage } = JSON.parse(line.slice("data: ".length));
    if (error) throw new ApiError(error);
    const { delta = {}, finish_reason } = choices[0] ?? {};
    const [text, reasoning] = [delta.content ?? "", delta.reasoning_content ?? ""];
    if (text || reasoning) {
      last = performance.now();
      first ??= last;
      turn.answer += text;
      turn.reasoning += reasoning;
      turn.tokens = (turn.tokens ?? 0) + 1; // A chunk is about a token, until the count comes.
      Object.assign(turn, { waited_s: (first - sentAt) / 1000, wrote_s: (last - first) / 1000 });
    }
    if (usage) Object.assign(turn, { tokens: usage.completion_tokens, counted: true });
    if (finish_reason) turn.end = finish_reason;
    redraw();
  }
  throwUnreachable();
}
