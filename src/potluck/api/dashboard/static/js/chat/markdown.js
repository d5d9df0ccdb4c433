// A model's Markdown as elements. They are built from the parser's tokens, never from HTML.

import MarkdownIt from "../../vendor/markdown-it.js";
import { Component, h } from "../../vendor/preact.js";
import { el } from "../dom.js";
import { copyButton } from "../widgets.js";

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const MAX_DEPTH = 100; // The parser doesn't limit how deeply emphasis nests.

const parser = new MarkdownIt({ html: false, breaks: true });
parser.validateLink = (url) => SAFE_LINK.test(url);

/** Parses its text again only when that changes. */
class Markdown extends Component {
  shouldComponentUpdate({ text }) {
    return text !== this.props.text;
  }

  render({ text }) {
    return el("div.markdown", elements(parser.parse(text, {})));
  }
}

export function markdown(text) {
  return h(Markdown, { text });
}

/** Tokens are a flat list, in which an element's children lie between its opening and its end. */
function elements(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) {
      open.push({ token, children: open.length > MAX_DEPTH ? open.at(-1).children : [] });
    } else if (token.nesting < 0) {
      const closed = open.pop();
      if (open.length <= MAX_DEPTH) open.at(-1).children.push(branch(closed));
    } else {
      open.at(-1).children.push(leaf(token));
    }
  }
  return open[0].children;
}

function branch({ token, children }) {
  if (token.hidden) return children;
  switch (token.tag) {
    case "a":
      return link(token.attrGet("href"), children);
    case "ol":
      return el("ol", { start: token.attrGet("start") }, children);
    case "table":
      return el("div.wide", { tabIndex: 0 }, el("table", children));
    case "th":
    case "td":
      return el(token.tag, { class: token.attrGet("style")?.split(":")[1] }, children);
    default:
      return el(token.tag, children);
  }
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return elements(token.children);
    case "fence":
    case "code_block":
      return code(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return el("code", token.content);
    case "image": // Fetching it would tell its host what the chat is about.
      return link(token.attrGet("src"), `Image: ${token.content || token.attrGet("src")}`);
    case "softbreak":
    case "hardbreak":
      return el("br");
    case "hr":
      return el("hr");
    default:
      return token.content;
  }
}

function link(href, children) {
  if (!SAFE_LINK.test(href)) return children;
  return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function code(text, language) {
  const caption = el("figcaption", el("span.clipped", language || "text"), copyButton(text));
  return el("figure.code", caption, el("pre", { tabIndex: 0 }, el("code", text)));
}
