// The picture of a placement: a block for each layer, an arc for each stage, a gap for each link.
// Angles are in turns, clockwise from the top.

import { el } from "../dom.js";
import { duration, layers } from "../format.js";
import { clipped, machineName, tint } from "../widgets.js";

const WIDTH = 560;
const HEIGHT = 420;
const RADIUS = 138;
const MAX_NAMED = 6; // With more stages than this, their names would collide.
const MAX_NUMBERED = 32;

export function ring(stages, centre, { busy }) {
  const arcs = layOut(stages);
  const named = stages.length <= MAX_NAMED;
  const viewBox = `${-WIDTH / 2} ${-HEIGHT / 2} ${WIDTH} ${HEIGHT}`;
  return el(
    "figure.ring",
    { class: named && "named" },
    el(
      "div.canvas",
      el(
        "svg",
        { viewBox, "aria-hidden": true }, // The table beside it says the same.
        el("circle.track", { r: RADIUS + 23 }),
        arcs.map(blocks),
        arcs.map((arc) => link(arc, named)),
        arcs.length <= MAX_NUMBERED && arcs.map(number),
      ),
      busy && el("div.token"), // Outside the SVG, it moves without the picture being repainted.
      named && arcs.map(label),
      el("figcaption", centre),
    ),
  );
}

/** Half of the circle is shared evenly, so that a stage of one layer can still be seen. */
function layOut(stages) {
  const total = stages.at(-1).layers[1];
  const gap = Math.min(0.036, 0.3 / stages.length);
  const at = (index, layer) => (index / stages.length + layer / total) / 2;
  return stages.map((stage, index) => {
    const [from, to] = [at(index, stage.layers[0]), at(index + 1, stage.layers[1])];
    return { stage, from: from + gap / 2, to: to - gap / 2, middle: (from + to) / 2, joint: to };
  });
}

function blocks({ stage, from, to }) {
  const count = stage.layers[1] - stage.layers[0];
  const step = (to - from) / count;
  const margin = Math.min(0.0016, step / 6);
  const block = (_, index) => {
    const d = sector(from + index * step + margin, from + (index + 1) * step - margin);
    return el("path", { d, class: index + 1 <= stage.fraction * count && "loaded" });
  };
  const props = { style: tint(stage.node), class: stage.lost && "lost" };
  const title = el("title", `${stage.node}, ${stage.device}: layers ${layers(stage)}`);
  return el("g.layers.tinted", props, title, Array.from({ length: count }, block));
}

function sector(from, to) {
  const [outer, inner, long] = [RADIUS + 14, RADIUS - 14, Number(to - from > 0.5)];
  return (
    `M${point(from, outer)} A${outer} ${outer} 0 ${long} 1 ${point(to, outer)} ` +
    `L${point(to, inner)} A${inner} ${inner} 0 ${long} 0 ${point(from, inner)}Z`
  );
}

function link({ stage, joint }, named) {
  const [x, y] = point(joint, RADIUS - 28 - 13 * Math.abs(Math.sin(2 * Math.PI * joint)));
  return el(
    "g.link",
    el("path", { d: `M-2 ${-RADIUS - 5}l5 5-5 5`, transform: `rotate(${360 * joint})` }),
    named && stage.delay_s !== null && el("text", { x, y }, duration(stage.delay_s)),
  );
}

function number({ stage, middle }, index) {
  const transform = `translate(${point(middle, RADIUS + 41)})`;
  const props = { transform, style: tint(stage.node), class: stage.lost && "lost" };
  return el("g.number.tinted", props, el("circle", { r: 11 }), el("text", index + 1));
}

/** Beside the ring a label hangs outwards, and above or below it is centred. */
function label({ stage, middle }) {
  const side = Math.sin(2 * Math.PI * middle);
  const hang = Math.abs(side) < 0.2 ? 0 : Math.sign(side);
  const [x, y] = point(middle, RADIUS + 34 + 16 * (1 - Math.abs(side) ** 3));
  const room = hang ? WIDTH / 2 - Math.abs(x) : 110;
  const style = {
    left: `${50 + (100 * x) / WIDTH}%`,
    top: `${50 + (100 * y) / HEIGHT}%`,
    maxWidth: `${(100 * room) / WIDTH}%`,
    translate: `${50 * (hang - 1)}% -50%`,
    justifyItems: ["end", "center", "start"][hang + 1],
  };
  return el(
    "div.label",
    { style, class: stage.lost && "lost", "aria-hidden": true },
    machineName(stage.node, "strong"),
    clipped(stage.phase ?? `layers ${layers(stage)}`),
  );
}

function point(turns, radius) {
  const angle = 2 * Math.PI * turns;
  return [radius * Math.sin(angle), -radius * Math.cos(angle)].map((n) => Number(n.toFixed(2)));
}
