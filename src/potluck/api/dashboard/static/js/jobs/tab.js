// The Jobs tab: every member's training and evolution jobs, with the running ones first.

import { call } from "../api.js";
import { confirmed } from "../dialog.js";
import { el, redraw } from "../dom.js";
import { feed, refresh } from "../feed.js";
import { count, figure, shortName, span } from "../format.js";
import { badge, clipped, machineName, meter, notice, prose, tint } from "../widgets.js";
import { chart } from "./chart.js";

const KINDS = {
  train: { verb: "Training", step: "step" },
  evolve: { verb: "Evolving", step: "generation" },
};
const STATES = {
  waiting: ["Waiting", "busy"],
  done: ["Done", "good"],
  failed: ["Failed", "bad"],
  cancelled: ["Cancelled"],
};

const cancellations = new Map(); // This page's requests to stop jobs, by the job's id.

export function jobsTab() {
  for (const { name } of feed.cluster.nodes) tint(name); // This matches the Cluster tab's colours.
  const newest = feed.cluster.jobs.toReversed();
  const live = newest.filter(isLive);
  const ended = newest.filter((job) => !isLive(job));
  return el(
    "div.sheet",
    el(
      "header.heading",
      el("h1", live.length ? `${count(live.length, "job")} under way` : "No job is under way"),
      ended.length > 0 && el("p.muted", `${ended.length} ended`),
    ),
    newest.length === 0 && nothingYet(),
    [...live, ...ended].map(jobCard),
  );
}

function nothingYet() {
  const how =
    "Start one in a terminal on any member, with `potluck train` or `potluck evolve`. " +
    "Its curves and each machine's share will show here.";
  return el(
    "div.card.empty",
    el("img", { src: "dashboard/icon.svg", alt: "" }),
    el("h2", "Train or evolve a model"),
    el("p.muted", prose(how)),
  );
}

function isLive({ state }) {
  return state === "running" || state === "waiting";
}

function jobCard(job) {
  const { id, name, status, error } = job;
  const { verb, step } = KINDS[job.kind];
  const cancellation = (isLive(job) && cancellations.get(id)) || {};
  const parts = [chart(id, status.curves, step), shares(status, job.state === "running")];
  return el(
    "article.card.job",
    { key: id, "aria-label": name },
    el(
      "header",
      el("h2.clipped", { title: name }, shortName(name)),
      badge(...(STATES[job.state] ?? [verb, "good"])),
      isLive(job) && cancelButton(job, cancellation),
    ),
    progress(job),
    error && notice("bad", error.message),
    cancellation.error && notice("bad", cancellation.error),
    parts.some(Boolean) && el("div.figures", parts),
    status.notes.length > 0 && notes(status.notes),
    el("footer.muted", el("span", `Job ${id}, saved on ${job.submitter} in`), clipped(job.out, "code")),
  );
}

function progress(job) {
  const { verb, step } = KINDS[job.kind];
  const { phase, step: at, steps, rate, unit, left_s } = job.status;
  const running = job.state === "running";
  const facts = [
    isLive(job) && phase !== verb.toLowerCase() && phase,
    steps > 0 ? `${step} ${figure(at)} of ${figure(steps)}` : at > 0 && `${step} ${figure(at)}`,
    running && rate > 0 && `${figure(rate)} ${unit}/s`,
    running && left_s !== null && `${span(left_s)} left`,
    job.ended_at !== null && `after ${span(job.ended_at - job.started_at)}`,
  ];
  return el(
    "div.job-progress",
    steps > 0 && meter(at / steps, `Progress of ${shortName(job.name)}`),
    el("p", facts.filter(Boolean).join(" · ")),
  );
}

function notes(lines) {
  const items = lines.map((line) => el("li", prose(line)));
  return el("details", el("summary", count(lines.length, "note")), el("ul.notes", items));
}

function cancelButton(job, { pending }) {
  const props = { "aria-disabled": pending, onClick: () => pending || cancel(job) };
  return el("button", props, pending ? "Stopping…" : "Stop");
}

async function cancel({ id, name }) {
  const text = "It saves a checkpoint first. The same command with `--resume` goes on from there.";
  if (!(await confirmed(`Stop ${shortName(name)}?`, text, "Stop"))) return;
  const cancellation = { pending: true };
  cancellations.set(id, cancellation);
  redraw();
  await call(`v1/jobs/${encodeURIComponent(id)}`, { method: "DELETE" }).catch(
    (error) => (cancellation.error = error.message),
  );
  await refresh();
  cancellation.pending = false;
  redraw();
}

/** Each device's role in a job, and its share of the work. */
function shares(status, running) {
  if (!status.shares.length) return null;
  const total = status.shares.reduce((sum, { done }) => sum + done, 0);
  const share = ({ node, device, role, done, rate }) =>
    el(
      "li.tinted",
      { style: tint(node) },
      machineName(node, "strong"),
      el("span", `${figure(done)} ${status.unit}`),
      meter(done / total, `Share of ${node}, ${device}`),
      clipped(`${device} · ${role}`, "small"),
      el("small", running && rate > 0 && `${figure(rate)}/s`),
    );
  return el("ul.shares", { "aria-label": "Shares", tabIndex: 0 }, status.shares.map(share));
}
