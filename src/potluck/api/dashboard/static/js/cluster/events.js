// What has happened to the cluster, newest first.

import { el } from "../dom.js";
import { feed } from "../feed.js";
import { clock, shortName } from "../format.js";
import { prose } from "../widgets.js";

const TONES = {
  joined: "good",
  ready: "good",
  recovering: "busy",
  left: "bad",
  lost: "bad",
  stuck: "bad",
};

function abridged(kind, subject, text) {
  const ofMachine = kind === "joined" || kind === "left";
  return ofMachine ? text : text.split(subject).join(shortName(subject));
}

export function events() {
  const latest = feed.cluster.events.toReversed();
  const item = ({ at, kind, subject, text }) =>
    el(
      "li",
      { key: `${at} ${text}`, class: TONES[kind] },
      el("time", clock(1000 * at)),
      el("p", { title: text }, prose(abridged(kind, subject, text))),
    );
  return el(
    "div.card.events",
    { role: "log", "aria-label": "Events", tabIndex: 0 },
    latest.length === 0 && el("p.muted", "Machines and models that come and go will show here."),
    el("ol", latest.map(item)),
  );
}
