// One model: what it is, whether it fits or how it runs, and what can be done with it.

import { chatWith } from "../chat/tab.js";
import { stagesOf, statusOf } from "../cluster/stages.js";
import { el } from "../dom.js";
import { embeds, feed, isStuck, placementsOf } from "../feed.js";
import { count, duration, figure, layers, shortName, size } from "../format.js";
import { badge, clipped, iconButton, machineName, meter, notice, prose, tint } from "../widgets.js";
import { actionOn, load, remove, unload } from "./actions.js";
import { check, fitOf } from "./fits.js";

export function isActive(name) {
  return placementsOf(name).length > 0 || isStuck(name);
}

export function modelRow(model) {
  const fit = fitOf(model.name);
  const name = fit.proposal?.model ?? model.name; // The proposal has the canonical name.
  const copies = feed.models.filter((stored) => stored.name === name);
  const bytes = copies[0]?.total_bytes ?? fit.proposal?.weight_bytes;
  const weight = bytes ? size(bytes) : model.rough_bytes && `about ${size(model.rough_bytes)}`;
  const { label, error } = actionOn(name);
  const buttons = isActive(name) ? activeActions(name) : !label && actions(model, name, fit, copies);
  return el(
    "li.model",
    { key: model.name, "aria-label": name },
    el(
      "div.about",
      el("h3", clipped(model.title ?? shortName(name)), el("span.muted", weight)),
      el("p.muted", model.about ?? holders(copies)),
      clipped(name, "code"),
    ),
    el("div.verdict", isActive(name) ? running(name) : label || verdict(fit)),
    el("div.actions", buttons),
    error && notice("bad", error),
  );
}

function holders(copies) {
  const held = copies.flatMap((copy) => Object.entries(copy.held_bytes)).filter(([, n]) => n > 0);
  if (!held.length) return null;
  const where = held.map(([node, bytes]) => `${node} (${size(bytes)})`).join(", ");
  const places = held.length > 3 ? count(new Map(held).size, "machine") : where;
  return el("span", { title: where }, [copies[0].quant, `on ${places}`].filter(Boolean).join(" "));
}

function running(name) {
  if (isStuck(name)) {
    return [badge("Can't run", "bad"), el("p.muted", prose(feed.cluster.stuck[name]))];
  }
  return placementsOf(name).map((placement) => {
    const { text, tone } = statusOf(placement);
    return [
      el("p", badge(text, tone), placement.state === "ready" && speed(name, placement)),
      placement.state === "loading" ? stagesOf(placement).map(progress) : spread(placement),
      placement.error && el("p.muted", prose(placement.error)),
    ];
  });
}

function progress({ node, fraction, phase, amount }) {
  return el(
    "div.progress.tinted",
    { style: tint(node), title: amount },
    machineName(node),
    meter(fraction, `Progress on ${node}`),
    el("span.muted", phase ?? "ready"),
  );
}

function verdict({ proposal, error, checking }) {
  if (proposal) {
    const [plan] = proposal.placements;
    const reasons = proposal.unused.map((u) => el("p", `${u.node} ${u.device}: `, prose(u.reason)));
    const unused = el("details", el("summary", count(reasons.length, "unused device")), reasons);
    return [el("p", badge("Fits", "good"), speed(proposal.model, plan)), spread(plan), reasons.length > 0 && unused];
  }
  if (checking) return el("p.pause", "Checking…");
  if (error) {
    const title = error.code === "model_does_not_fit" ? "Doesn't fit" : "Can't be used now";
    return [el("p", badge(title, "bad")), el("p.muted", prose(error.message))];
  }
  return el("p", badge("Not checked"));
}

function speed(name, { predicted, context }) {
  if (embeds(name)) return "for embeddings";
  const title =
    `Predicted: the first token after ${duration(predicted.first_token_s)}, ` +
    `with room for ${count(context, "token")}`;
  return el("span", { title }, `about ${figure(predicted.tokens_per_s)} tokens/s`);
}

/** A bar that shows how the layers are split among the machines. */
function spread({ stages }) {
  const nodes = [...new Set(stages.map((stage) => stage.node))];
  const part = (stage) =>
    el("span.tinted", {
      title: `${stage.node}, ${stage.device}: layers ${layers(stage)}`,
      style: { ...tint(stage.node), flexGrow: `${stage.layers[1] - stage.layers[0]}` },
    });
  const where = nodes.length > 3 ? count(nodes.length, "machine") : nodes.join(", ");
  return [el("div.spread", stages.map(part)), clipped(`On ${where}`, "small")];
}

function activeActions(name) {
  const placements = placementsOf(name);
  const requests = placements.reduce((sum, placement) => sum + placement.requests, 0);
  const ready = placements.some(({ state }) => state === "ready");
  return [
    ready && !embeds(name) && el("button.primary", { onClick: () => chatWith(name) }, "Chat"),
    el("button", { onClick: () => unload(name, requests) }, "Unload"),
  ];
}

function actions(model, name, { proposal, checking }, copies) {
  const held = copies.flatMap((copy) => Object.values(copy.held_bytes)).reduce((a, b) => a + b, 0);
  return [
    proposal
      ? el("button.primary", { onClick: () => load(name) }, "Load")
      : el("button", { "aria-disabled": checking, onClick: () => check(model.name) }, "Check"),
    copies.length > 0 && iconButton("delete", "Delete", () => remove(name, held)),
  ];
}
