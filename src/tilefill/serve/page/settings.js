// The settings dialog, as the fields of a request.

import { byId } from "./dom.js";

byId("open-settings").onclick = () => byId("settings").showModal();

const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);

export function suggestTokenLimit(limit) {
  byId("max-tokens").value ||= limit;
}

export function withSettings(messages) {
  const system = byId("system").value.trim();
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    max_tokens: number("max-tokens"),
    temperature: number("temperature"),
    seed: number("seed"),
  };
}
