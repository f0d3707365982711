// One step of an answer: the text that was final, what has just become so, and the positions still open.

import { element } from "./dom.js";

function cell({ text, state, revised }) {
  const className = `cell ${state}${revised ? " revised" : ""}`;
  // A line break, or a token with no text such as the one that ends the answer, would leave an empty box.
  const shown = state === "masked" ? "" : text.replace(/^\n/, "↵\n") || "∎";
  return element("span", { className, title: revised ? `${state}, revised` : state }, shown);
}

/** `from` and `to` bound the part of `text` that this step settled. */
export function drawStep(target, text, { from, to, cells }) {
  const settled = from < to ? [cell({ text: text.slice(from, to), state: "stable" })] : [];
  // Read aloud, guesses would pass for the answer.
  const open = element("span", { className: "canvas", ariaHidden: "true" }, ...cells.map(cell));
  target.replaceChildren(text.slice(0, from), ...settled, open);
}
