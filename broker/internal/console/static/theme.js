// Light, dark, or as the system has it.

import { byId, show } from "./dom.js";

const themes = ["auto", "light", "dark"];
const key = "geminga.theme";

/** @param {string} theme */
function apply(theme) {
  document.documentElement.dataset.theme = theme;
  show(byId("theme"), `Theme: ${theme}`);
}

export function offerThemes() {
  apply(localStorage.getItem(key) ?? "auto");
  byId("theme").addEventListener("click", () => {
    const next = themes[themes.indexOf(document.documentElement.dataset.theme ?? "") + 1] ?? "auto";
    localStorage.setItem(key, next);
    apply(next);
  });
}
