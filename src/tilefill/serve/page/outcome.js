// What stands under a finished answer.

import { element } from "./dom.js";

const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const sentence = (message) => message.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()) + ".";

export const note = (text) => element("p", { className: "note" }, text);
export const problem = (error) => element("p", { className: "problem", role: "alert" }, sentence(error.message));

/** An emulator's times say nothing about a device, so they are left out. */
export function figures({ prompt_ms, tokens_per_second, predicted_n, passes }, timeSource) {
  const wait = prompt_ms < 1000 ? `${rounded(prompt_ms)} ms` : `${rounded(prompt_ms / 1000)} s`;
  const timed = [[wait, "to first token"], [rounded(tokens_per_second), "tokens/s"]];
  const listed = [
    ...(timeSource === "emulated" ? [] : timed),
    ...(passes ? [[(predicted_n / passes).toFixed(1), "tokens per pass"]] : []),
    [predicted_n, `token${predicted_n === 1 ? "" : "s"} in ${passes} pass${passes === 1 ? "" : "es"}`],
  ];
  const items = listed.map(([value, meaning]) => element("li", {}, element("b", {}, value), ` ${meaning}`));
  return element("ul", { className: "figures", ariaLabel: "Figures" }, ...items);
}

/** They come best first. */
export function candidates(listed) {
  const item = ({ text, score, reason }, index) =>
    element(
      "li",
      {},
      element("span", { className: "score" }, score === null ? "–" : score.toFixed(3)),
      element("p", { className: "words", dir: "auto" }, text),
      element("span", { className: "rank" }, index ? `No. ${index + 1}` : "Chosen"),
      element("span", { className: "reason" }, reason),
    );
  const summary = element("summary", {}, "Candidates and scores");
  return element("details", { className: "candidates", open: true }, summary, element("ol", {}, ...listed.map(item)));
}
