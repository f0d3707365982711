// The decoder picker.

import { byId } from "./dom.js";

const COUNTS = [2, 4, 8, 16];
const DECODERS = [
  { name: "Server's default" },
  { name: "Left to right", type: "default" },
  ...["fast", "threshold", "exact"].map((preset) => ({ name: `Diffusion: ${preset}`, type: "diffusion", preset })),
  {
    name: "Best of N",
    type: "best_of",
    count: { field: "n", noun: "candidates" },
    scorers: { vote: "by vote", logprob: "by likelihood", self: "by self-check" },
  },
  {
    name: "Beam search",
    type: "beam",
    count: { field: "width", noun: "beams" },
    scorers: { "": "by token", logprob: "by step likelihood", self: "by step self-check" },
  },
  { name: "Speculation", type: "speculative" },
];

const [picker, counts, scorers] = ["decoder", "count", "scorer"].map(byId);

function fill(select, options) {
  select.replaceChildren(...options);
  select.hidden = !options.length;
}

function showDetails() {
  const chosen = DECODERS[picker.value];
  fill(counts, chosen.count ? COUNTS.map((n) => new Option(`${n} ${chosen.count.noun}`, n, n === 4, n === 4)) : []);
  fill(scorers, Object.entries(chosen.scorers ?? {}).map(([value, name]) => new Option(name, value)));
}

export function offerDecoders(types) {
  // A diffusion model's own decoder is one of its presets.
  const offered = types.filter((type) => type !== "default" || !types.includes("diffusion"));
  const suitable = [...DECODERS.entries()].filter(([, { type }]) => !type || offered.includes(type));
  fill(picker, suitable.map(([index, { name }]) => new Option(name, index)));
  picker.onchange = showDetails;
}

/** The request's `decoder` field, and that choice in words. */
export function chosenDecoder() {
  const { name, type, preset, count } = DECODERS[picker.value];
  if (!count) return { label: name, decoder: type && { type, preset } };
  return {
    label: `${counts.selectedOptions[0].text}, ${scorers.selectedOptions[0].text}`,
    decoder: { type, [count.field]: Number(counts.value), scorer: scorers.value || undefined },
  };
}
