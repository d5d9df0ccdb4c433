// Whether a model fits, and how it is or would be split.

import { el } from "../dom.js";
import { embeds } from "../feed.js";
import { count, duration, figure, layers } from "../format.js";
import { badge, prose, tint } from "../widgets.js";
import { adviceButtons } from "./advice.js";

/** `subject` is as `adviceButtons` describes it. */
export function verdict({ proposal, error, checking }, subject) {
  if (proposal) {
    const [plan] = proposal.placements;
    const reasons = proposal.unused.map((u) => el("p", `${u.node} ${u.device}: `, prose(u.reason)));
    const unused = el("details", el("summary", count(reasons.length, "unused device")), reasons);
    const fits = el("p", badge("Fits", "good"), speed(proposal.model, plan));
    return [fits, proposal.placements.map(spread), reasons.length > 0 && unused];
  }
  if (checking) return el("p.pause", "Checking…");
  if (error) {
    const title = error.code === "model_does_not_fit" ? "Doesn't fit" : "Can't be used now";
    return [el("p", badge(title, "bad")), el("p.muted", prose(error.message)), adviceButtons(error.message, subject)];
  }
  return el("p", badge("Not checked"));
}

export function speed(name, { predicted }) {
  if (embeds(name)) return "for embeddings";
  const title = `Predicted: the first token after ${duration(predicted.first_token_s)}`;
  return el("span", { title }, `about ${figure(predicted.tokens_per_s)} tokens/s`);
}

/** A bar that shows how the layers are split among the machines. */
export function spread({ stages, context, kv_cache }) {
  const nodes = [...new Set(stages.map((stage) => stage.node))];
  const part = (stage) =>
    el("span.tinted", {
      title: `${stage.node}, ${stage.device}: layers ${layers(stage)}`,
      style: { ...tint(stage.node), flexGrow: `${stage.layers[1] - stage.layers[0]}` },
    });
  const where = nodes.length > 3 ? count(nodes.length, "machine") : nodes.join(", ");
  const cache = kv_cache === "f16" ? "" : ` · ${kv_cache} cache`;
  const facts = `On ${where} · ${context.toLocaleString("en")}-token context${cache}`;
  return [el("div.spread", stages.map(part)), el("small", facts)];
}
