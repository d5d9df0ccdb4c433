// A chat's turns.

import { Component, createRef, h } from "../../vendor/preact.js";
import { el } from "../dom.js";
import { isStuck, placementsOf, whyStuck } from "../feed.js";
import { count, duration, figure, shortName } from "../format.js";
import { actionOn } from "../models/actions.js";
import { adviceButtons, failureNotice } from "../models/advice.js";
import { copyButton, iconButton, notice, prose } from "../widgets.js";
import { streamingTurn } from "./generate.js";
import { picturesOf } from "./history.js";
import { markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

const NEAR_END_PX = 24;
const ENDINGS = { stopped: "stopped", length: "cut short by the length limit" };

/** Stays at the end as the answer grows, unless the reader has scrolled up. */
class AutoScroll extends Component {
  box = createRef();

  componentDidMount() {
    this.box.current.scrollTop = this.box.current.scrollHeight;
  }

  getSnapshotBeforeUpdate() {
    const { scrollHeight, scrollTop, clientHeight } = this.box.current;
    return scrollHeight - scrollTop - clientHeight < NEAR_END_PX;
  }

  componentDidUpdate({ turns }, _, wasAtEnd) {
    if (wasAtEnd || turns !== this.props.turns) this.componentDidMount();
  }

  render({ children }) {
    const props = { ref: this.box, tabIndex: 0, role: "region", "aria-label": "Conversation" };
    return el("div.transcript", props, children);
  }
}

/** `actions` has `retry`, `edit` and `remove`, which each take a turn. `retry` may take a model too. */
export function transcript({ id, turns }, actions) {
  const shown = turns.map((turn) => exchange(turn, !streamingTurn(id) && actions));
  return h(AutoScroll, { key: id, turns: turns.length }, shown);
}

function exchange(turn, actions) {
  const { question, reasoning, answer, error = turn.notice } = turn;
  const live = streamingTurn(turn.chat) === turn;
  const thinking = el("summary", live && !answer ? "Thinking…" : "Reasoning");
  const retry = actions.retry && (() => actions.retry(turn));
  const pause = actionOn(turn.id).label || (live && delay(turn));
  const pictures = picturesOf(turn).map((id, index) => el("li", { key: id }, thumbnail(id, index)));
  const subject = { model: turn.noticeModel ?? turn.model, key: turn.id };
  const again = retry && el("button", { onClick: retry }, "Try again");
  const advice = error && retry && adviceButtons(`${error}`, { ...subject, after: (model) => actions.retry(turn, model) });
  const stuck = live && isStuck(turn.model);
  return el(
    "article.turn",
    { key: turn.id, "aria-busy": live },
    pictures.length > 0 && el("ul.pictures", pictures),
    question && el("p.question", question),
    reasoning && el("details.reasoning", thinking, markdown(reasoning)),
    el("div.answer", markdown(answer)),
    pause && el("p.pause", { role: "status" }, pause),
    stuck && adviceButtons(whyStuck(turn.model), subject),
    error && notice("bad", `${error}`, again, advice),
    (error || stuck) && failureNotice(turn.id),
    el(
      "footer",
      el("span", figures(turn, live).filter(Boolean).join(" · ")),
      !live && answer && copyButton(answer, "Copy answer"),
      el(
        "span.turn-actions",
        retry && iconButton("retry", "Retry", retry),
        actions.edit && iconButton("edit", "Edit", () => actions.edit(turn)),
        actions && iconButton("delete", "Delete this turn", () => actions.remove(turn)),
      ),
    ),
  );
}

/** Why no text is coming, as far as the cluster's state tells. */
function delay({ model, tokens }) {
  const placements = placementsOf(model);
  if (placements.some(({ state }) => state === "ready")) return !tokens && "Processing the prompt…";
  if (isStuck(model)) return prose(whyStuck(model));
  if (placements.some(({ state, recovering }) => recovering || state === "failed")) {
    return "Part of the model was lost. The answer continues once the model has recovered…";
  }
  return !tokens && "Loading the model…";
}

function figures({ model, tokens, counted, wrote_s, waited_s, end }, live) {
  const about = counted ? "" : "about ";
  return [
    shortName(model),
    tokens > 1 && wrote_s > 0 && `${about}${figure((tokens - 1) / wrote_s)} tokens/s`,
    counted && tokens > 0 && count(tokens, "token"),
    waited_s > 0 && `first after ${duration(waited_s)}`,
    end ? ENDINGS[end] : !live && "Unfinished",
  ];
}
