// One model: what it is, whether it fits or how it runs, and what can be done with it.

import { chatWith } from "../chat/tab.js";
import { stagesOf, statusOf } from "../cluster/stages.js";
import { el } from "../dom.js";
import { aliasesOf, embeds, feed, isStuck, placementsOf } from "../feed.js";
import { count, shortName, size } from "../format.js";
import { badge, clipped, iconButton, machineName, meter, prose, tint } from "../widgets.js";
import { actionOn, load, remove, unload } from "./actions.js";
import { adviceButtons, failureNotice } from "./advice.js";
import { check, fitOf } from "./fits.js";
import { showOptions } from "./options.js";
import { speed, spread, verdict } from "./verdict.js";

export function isActive(name) {
  return placementsOf(name).length > 0 || isStuck(name);
}

export function modelRow(model) {
  const fit = fitOf(model.name);
  const name = fit.proposal?.model ?? model.name; // The proposal has the canonical name.
  const copies = feed.models.filter((stored) => stored.name === name);
  const bytes = copies[0]?.total_bytes ?? fit.proposal?.weight_bytes;
  const weight = bytes ? size(bytes) : model.rough_bytes && `about ${size(model.rough_bytes)}`;
  const aliases = aliasesOf(name);
  const { label } = actionOn(name);
  const buttons = isActive(name) ? activeActions(name) : !label && actions(model, name, fit, copies);
  return el(
    "li.model",
    { key: model.name, "aria-label": name },
    el(
      "div.about",
      el("h3", clipped(model.title ?? shortName(name)), el("span.muted", weight)),
      el("p.muted", model.about ?? holders(copies)),
      aliases.length > 0 && el("p.muted", `Also called ${aliases.join(", ")}`),
      (model.title ?? shortName(name)) !== name && clipped(name, "code"),
    ),
    el("div.verdict", isActive(name) ? running(name) : label || verdict(fit, { model: name })),
    el("div.actions", buttons),
    failureNotice(name),
  );
}

function holders(copies) {
  const held = copies.flatMap((copy) => Object.entries(copy.held_bytes)).filter(([, n]) => n > 0);
  if (!held.length) return null;
  const where = held.map(([node, bytes]) => `${node} (${size(bytes)})`).join(", ");
  const places = held.length > 3 ? count(new Map(held).size, "machine") : where;
  return el("span", { title: where }, [copies[0].quant, copies[0].found && "found", `on ${places}`].filter(Boolean).join(" "));
}

function running(name) {
  if (isStuck(name)) {
    const why = feed.cluster.stuck[name];
    return [el("p", badge("Can't run", "bad")), el("p.muted", prose(why)), adviceButtons(why, { model: name })];
  }
  return placementsOf(name).map((placement) => {
    const { text, tone } = statusOf(placement);
    return [
      el("p", badge(text, tone), placement.state === "ready" && speed(name, placement)),
      placement.state === "loading" ? stagesOf(placement).map(progress) : spread(placement),
      placement.error && el("p.muted", prose(placement.error)),
      placement.error && adviceButtons(placement.error, { model: name }),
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

function activeActions(name) {
  const ready = placementsOf(name).some(({ state }) => state === "ready");
  return [
    ready && !embeds(name) && el("button.primary", { onClick: () => chatWith(name) }, "Chat"),
    el("button", { onClick: () => unload(name) }, "Unload"),
    optionsButton(name),
  ];
}

function optionsButton(name) {
  return iconButton("settings", "Load options", () => showOptions(name));
}

function actions(model, name, { proposal, checking }, copies) {
  const held = copies.flatMap((copy) => Object.values(copy.held_bytes)).reduce((a, b) => a + b, 0);
  // Another program's files are never deleted, but what other machines have copied of them can be.
  const deletable = copies.some(({ found, held_bytes }) => !found || Object.keys(held_bytes).length > 1);
  return [
    proposal
      ? el("button.primary", { onClick: () => load({ model: name }) }, "Load")
      : el("button", { "aria-disabled": checking, onClick: () => check(model.name) }, "Check"),
    optionsButton(name),
    deletable && iconButton("delete", "Delete", () => remove(name, held)),
  ];
}
