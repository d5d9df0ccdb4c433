// A button for each piece of advice in a node's message.
//
// Messages advise in the command line's words, such as `--context 4096`. Tests hold these patterns
// to the messages that nodes give.

import { el } from "../dom.js";
import { feed, isStuck, placementsOf, target } from "../feed.js";
import { count, shortName } from "../format.js";
import { notice } from "../widgets.js";
import { actionOn, load, makeRoom, runningOptions } from "./actions.js";
import { showOptions } from "./options.js";

/**
 * Each piece has a `label`, and says what to do: `load` a model with changed `options`, `unload`
 * some, `ask` for options, or go to a tab's `hash`. `others` are the other models that are loaded.
 */
export function adviceIn(text, model, others, stuck = false) {
  const all = (pattern) => [...text.matchAll(pattern)].map((match) => match[1]);
  const listed = (pattern) => all(pattern).flatMap((list) => list.split(", "));
  const changed = (label, options) => ({ label: `Load with ${label}`, load: model, options });
  const another = (verb, name) => ({ label: `${verb} ${name}`, load: name });
  const unload = (names, load) => {
    const which = names.length > 2 ? count(names.length, "model") : names.map(shortName).join(" and ");
    return { label: `Unload ${which}${load ? ", then load" : ""}`, unload: names, load };
  };
  // The list is searched for known names, since a path may have a comma in it.
  const inTheWay = all(/make room with `potluck unload`: (.+)\.$/gm).map((list) =>
    others.filter((name) => `, ${list}, `.includes(`, ${name}, `)),
  );
  const [source] = all(/^(.+) has no quantisation /g);
  return [
    all(/--replicas (\d+)/g).map((n) => changed(count(+n, "replica"), { replicas: +n })),
    all(/--context (\d+)/g).map((n) => changed(`a context of ${(+n).toLocaleString("en")}`, { context: +n })),
    listed(/--kv-cache (?:one of: )?((?:f16|q\d_\d)(?:, \w+)*)/g).map((type) =>
      changed(`the ${type} cache`, { kv_cache: type }),
    ),
    all(/smaller quantisation would fit: (.+)$/gm).map((name) => another("Load", name)),
    listed(/ has no quantisation .* Choose one of: (.+)\.$/gm).map((tag) => ({
      label: `Load ${tag}`,
      load: `${source}:${tag}`,
    })),
    listed(/Name one of them: (.+?)(?: and \d+ more)?\.$/gm).map((name) => another("Load", name)),
    all(/Get it with: potluck pull "?(.+?)"?$/gm).map((name) => another("Download and load", name)),
    inTheWay.filter((names) => names.length).map((names) => unload(names, model)),
    all(/`potluck unload ([^`]+)`/g).map((name) => unload([name])),
    // A plan that unloading would help says so above. A stuck model comes back by itself.
    stuck && text.includes("unload a model") ? others.map((name) => unload([name])) : [],
    /--context\./.test(text) ? [{ label: "Change the context", ask: true }] : [],
    text.includes("`potluck pull`") ? [{ label: "Choose a model", hash: "#models" }] : [],
    text.includes("`potluck rm`") ? [{ label: "Choose a model to delete", hash: "#models" }] : [],
    text.includes("`potluck jobs cancel`") ? [{ label: "Show the jobs", hash: "#jobs" }] : [],
  ].flat();
}

/**
 * `subject` has the `model` that the message is about, and may have: the `options` that it was
 * given for, the `key` under which progress and failure show, what to call `before` acting, and
 * what to call with the model's name `after` that has worked.
 */
export function adviceButtons(text, subject) {
  const { model, key = model } = subject;
  const loaded = new Set(feed.cluster.placements.map((placement) => placement.model));
  const others = [...loaded].filter((name) => name !== target(model) && !isStuck(name));
  const button = (piece) =>
    piece.hash
      ? el("a.button.small", { href: piece.hash, onClick: subject.before }, piece.label)
      : el("button.small", { type: "button", onClick: () => follow(piece, subject) }, piece.label);
  const pieces = adviceIn(text, model, others, isStuck(model)).filter(
    ({ hash, unload = [] }) => hash !== location.hash && unload.every((name) => placementsOf(name).length),
  );
  return pieces.length > 0 && !actionOn(key).label && el("div.advice", pieces.map(button));
}

/** Why the latest action under this key failed, with that message's own advice. */
export function failureNotice(key) {
  const { error, subject } = actionOn(key);
  return error && notice("bad", error, adviceButtons(error, subject));
}

async function follow(piece, { model, options = runningOptions(model), key = model, before, after }) {
  await before?.();
  if (piece.ask) return showOptions(model, { key, after });
  const next = { model: piece.load ?? model, options: { ...options, ...piece.options }, key, after };
  if (piece.unload && !(await makeRoom(piece.unload, next))) return;
  if (piece.load) load(next);
  else after?.(model);
}
