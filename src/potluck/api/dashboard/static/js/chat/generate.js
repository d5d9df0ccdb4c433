// Sends a chat request, and fills in its turn as the response streams.

import { ApiError, lines, throwUnreachable } from "../api.js";
import { redraw } from "../dom.js";
import * as history from "./history.js";
import { settings } from "./settings.js";

const SAVE_EVERY_MS = 1000;
const DISCARDED = new DOMException("The chat was deleted.", "AbortError");

// A reload breaks a request off, so a lost connection counts only if the page outlasts this.
const LEAVING_MS = 500;

const running = new Map(); // Each chat's streaming turn and its AbortController, by the chat's id.

export function streamingTurn(chat) {
  return running.get(chat)?.turn;
}

export function stop(chat) {
  running.get(chat)?.controller.abort();
}

/** The new turn takes the place of those in `old`, but only once it has some text. */
export async function generate(chat, earlier, model, question, old = []) {
  const [replaced, ...later] = old;
  const at = replaced?.at ?? Math.max(Date.now(), (earlier.at(-1)?.at ?? 0) + 1);
  const turn = { id: replaced?.id ?? history.newId(), chat, at, model, question, answer: "", reasoning: "" };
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
    await stream(turn, request(earlier, turn), controller.signal);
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
    history.show({ ...replaced, notice: turn.error });
  }
}

export function discard(chat) {
  running.get(chat.id)?.controller.abort(DISCARDED);
  history.forget(chat.turns);
}

function request(earlier, { model, question }) {
  const { system, temperature, top_p, max_tokens } = settings;
  // Many templates insist that roles alternate, so a question whose answer failed is left out.
  const past = earlier.filter((turn) => turn.answer && !turn.error);
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...past.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]),
    { role: "user", content: question },
  ].map(({ role, content }) => ({ role, content: content.toWellFormed() }));
  const streamed = { stream: true, stream_options: { include_usage: true } };
  return { model, messages, temperature, top_p, max_tokens, ...streamed };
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
