// One placement's card: its ring, its stages, and where a token's time goes.

import { el } from "../dom.js";
import { embeds, isStuck, placementsOf } from "../feed.js";
import { count, duration, figure, layers, shortName, size } from "../format.js";
import { adviceButtons } from "../models/advice.js";
import { badge, clipped, machineName, notice, tint } from "../widgets.js";
import { ring } from "./ring.js";
import { stagesOf, statusOf } from "./stages.js";

const COLUMNS = ["Stage", "Layers", "Memory", "Computes", "Next hop"];

export function placementCard(placement) {
  const { id, model, state, error, activity } = placement;
  const stages = stagesOf(placement);
  const status = statusOf(placement);
  // A placement that isn't ready may be replacing another, so it doesn't count as a replica.
  const replicas = placementsOf(model).filter((other) => other.state === "ready");
  const replica = replicas.length > 1 && replicas.indexOf(placement) + 1;
  const busy = state === "ready" && placement.requests > 0;
  const timed = state === "ready" && !embeds(model);
  return el(
    "article.card.placement",
    { key: id, "aria-label": model },
    el(
      "header",
      el("h2.clipped", { title: model }, shortName(model)),
      replica > 0 && badge(`Replica ${replica} of ${replicas.length}`),
      badge(status.text, status.tone),
      el("p.muted", facts(placement).join(" · ")),
    ),
    error && !isStuck(model) && notice("bad", error, adviceButtons(error, { model })),
    ring(stages, centre(placement, stages), { busy }),
    el("div.details", table(stages, activity), timed && timing(stages, activity)),
  );
}

function facts({ context, kv_cache, draft, pinned, activity }) {
  return [
    `${context.toLocaleString("en")}-token context`,
    kv_cache !== "f16" && `${kv_cache} cache`,
    activity.held_tokens > 0 && `${activity.held_tokens.toLocaleString("en")} cached`,
    draft && `drafted by ${shortName(draft)}`,
    !pinned && "unloads when its memory is needed",
  ].filter(Boolean);
}

function centre({ model, state, recovering, requests, activity, predicted }, stages) {
  const lines = (big, small, note) => [el("strong", big), el("span", small), el("small", note)];
  if (state === "failed") return el("strong.word", "Stopped");
  if (state === "loading") {
    const ready = stages.filter((stage) => stage.state === "ready").length;
    return lines(`${ready}/${stages.length}`, "stages ready", recovering && "recovering");
  }
  if (embeds(model)) return lines(requests ? "Busy" : "Idle", "embeddings");
  if (!requests && !activity.tokens_per_s) {
    const measured = activity.measured_tokens_per_s;
    const speed = `${figure(measured || predicted.tokens_per_s)} tokens/s`;
    return lines("Idle", speed, measured ? "measured" : "predicted");
  }
  const waiting = activity.waiting ? `, ${activity.waiting} queued` : "";
  const note = requests > 0 && count(requests, "request") + waiting;
  if (!activity.tokens_per_s) return lines("Busy", "prefill", note);
  return lines(figure(activity.tokens_per_s), "tokens/s", note);
}

function table(stages, { stages_s }) {
  const row = (stage, index) =>
    el(
      "tr.tinted",
      { style: tint(stage.node), class: stage.lost && "lost" },
      el(
        "th",
        { scope: "row" },
        el(
          "div.who",
          el("span.dot", index + 1),
          machineName(stage.node, "strong"),
          clipped(notes(stage, index === stages.length - 1)),
        ),
      ),
      el("td", layers(stage)),
      el("td", size(stage.memory_bytes)),
      el("td.optional", stages_s[index] ? duration(stages_s[index]) : "–"),
      el("td", stage.delay_s === null ? "–" : duration(stage.delay_s)),
    );
  const heading = (text) => el("th", { scope: "col", class: text === "Computes" && "optional" }, text);
  return el(
    "table.stages",
    { class: stages.length > 6 && "dense" },
    el("thead", el("tr", COLUMNS.map(heading))),
    el("tbody", stages.map(row)),
  );
}

function notes({ device, phase, experts_in_ram, prompt_gpu, draft_device }, head) {
  const all = [device, phase, head && "head", experts_in_ram && "experts in RAM"];
  all.push(prompt_gpu && `prompts on ${prompt_gpu}`, draft_device && `drafts on ${draft_device}`);
  return all.filter(Boolean).join(" · ");
}

function timing(stages, { stages_s, links_s, queued_s }) {
  const computing = stages_s.reduce((sum, seconds) => sum + seconds, 0);
  const total = computing + links_s + queued_s;
  const summary = total > 0 && el("span.muted", `${duration(total)} per round trip`);
  const title = el("h3", "Where time goes", summary);
  if (!total) {
    const chat = el("a", { href: "#chat" }, "Start a chat");
    return el("section.timing", title, el("p.muted", chat, " to see each machine's share."));
  }
  const part = (kind, seconds, name, style) =>
    el(`span.${kind}`, {
      title: `${name}: ${duration(seconds)}`,
      style: { ...style, width: `${(100 * seconds) / total}%` },
    });
  const computes = ({ node }, index) => part("tinted", stages_s[index] ?? 0, node, tint(node));
  const key = (kind, seconds, name) => el("li", el(`span.${kind}`), `${name} ${duration(seconds)}`);
  const parts = [
    ["links", links_s, "On links"],
    ["queued", queued_s, "Queued"],
  ];
  return el(
    "section.timing",
    title,
    el("div.round-trip", stages.map(computes), ...parts.map((entry) => part(...entry))),
    el("ul", key("computing", computing, "Computing"), ...parts.map((entry) => key(...entry))),
  );
}
