// A button that copies text.

import { Component, h } from "../vendor/preact.js";
import { el } from "./dom.js";

const SAID_FOR_MS = 2000;

class Copy extends Component {
  copy = async ({ currentTarget }) => {
    const copied = await toClipboard(this.props.text, currentTarget);
    this.setState({ said: copied ? "Copied" : "Select it to copy" });
    setTimeout(() => this.setState({ said: null }), SAID_FOR_MS);
  };

  render({ label }, { said }) {
    const props = { type: "button", "aria-live": "polite", onClick: this.copy };
    return el("button.plain.small", props, said ?? label);
  }
}

export function copyButton(text, label = "Copy") {
  return h(Copy, { text, label });
}

async function toClipboard(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, a page has only the old way.
    const field = Object.assign(document.createElement("textarea"), { value: text });
    field.className = "unseen";
    button.after(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    button.focus();
    return copied;
  }
}
