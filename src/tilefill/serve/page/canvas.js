// One step of an answer: the text that was final, what has just become so, and the positions still open.

import { element } from "./dom.js";

function cell({ text, state, revised }) {
  const className = `cell ${state}${revised ? " revised" : ""}`;
  return element("span", { className, title: revised ? `${state}, revised` : state }, text);
}

/** `from` and `to` bound the part of `text` that this step settled. */
export function drawStep(target, text, { from, to, cells }) {
  const settled = from < to ? [cell({ text: text.slice(from, to), state: "stable" })] : [];
  // Read aloud, guesses would pass for the answer.
  const open = element("span", { className: "canvas", ariaHidden: "true" }, ...cells.map(cell));
  target.replaceChildren(text.slice(0, from), ...settled, open);
}
