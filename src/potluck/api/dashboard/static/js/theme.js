// Light or dark: the system's theme, unless the user has chosen the other.

import { redraw } from "./dom.js";
import * as storage from "./storage.js";
import { iconButton } from "./widgets.js";

const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;

root.style.colorScheme = storage.read("theme")?.scheme ?? "";
system.addEventListener("change", redraw);

export function themeButton() {
  const usual = system.matches ? "dark" : "light";
  const other = (root.style.colorScheme || usual) === "dark" ? "light" : "dark";
  return iconButton(other, `Use the ${other} theme`, () => {
    root.style.colorScheme = other === usual ? "" : other;
    storage.write("theme", { scheme: root.style.colorScheme });
    redraw();
  });
}
