// The server's routes. A failure is an Error whose message can be shown.

import { askForKey, authorization } from "./key.js";

function unreachable() {
  throw new Error("the server stopped answering; check that it is running");
}

async function request(path, options) {
  const headers = { "Content-Type": "application/json", ...authorization() };
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    if (await askForKey()) return request(path, options);
    throw new Error("this server needs its API key");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered with status ${response.status}`);
}

export async function describeModel() {
  return (await (await request("v1/models")).json()).data[0];
}

export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_canvas: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) unreachable();
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
