// The API key: asking for it, and remembering it in this tab.

import { byId } from "./dom.js";

const STORED = "tilefill-key";

export function authorization() {
  const key = sessionStorage.getItem(STORED);
  // A header holds bytes, and the server compares them with the key's UTF-8.
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

/** Resolves to whether one was given. */
export async function askForKey() {
  const dialog = byId("key-prompt");
  byId("key-refused").textContent = sessionStorage.getItem(STORED) ? "The server refused that key." : "";
  sessionStorage.removeItem(STORED);
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue) sessionStorage.setItem(STORED, byId("key").value);
  return Boolean(dialog.returnValue);
}
