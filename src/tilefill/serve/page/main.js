// The conversation, and the controls that drive it.

import { describeModel, streamChat } from "./api.js";
import { chosenDecoder, offerDecoders } from "./decoders.js";
import { byId } from "./dom.js";
import { problem } from "./outcome.js";
import { follow } from "./scroll.js";
import { withSettings } from "./settings.js";
import { Turn } from "./turn.js";
import { welcome } from "./welcome.js";

const [prompt, send, stop] = ["prompt", "send", "stop"].map(byId);
let model = null;
let history = [];
let running = null;

function updateComposer() {
  const hadFocus = [send, stop].includes(document.activeElement);
  send.disabled = !model || !prompt.value.trim();
  send.hidden = Boolean(running);
  stop.hidden = !running;
  if (hadFocus) prompt.focus();
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function announce(text) {
  byId("announcer").textContent = text;
}

async function ask(content) {
  const [earlier, question] = [history, { role: "user", content }];
  const { label, decoder } = chosenDecoder();
  const turn = new Turn(content, { label, timeSource: model.meta.time_source, slowly: byId("slow").checked });
  const { signal } = (running = new AbortController());
  byId("thread").append(turn.root);
  follow();
  updateComposer();
  announce("Answering");
  try {
    for await (const chunk of streamChat({ ...withSettings([...earlier, question]), decoder }, signal)) {
      turn.receive(chunk);
    }
    turn.finish();
    announce(`Answer: ${turn.text}`);
  } catch (error) {
    if (signal.aborted) {
      turn.stop();
    } else {
      turn.fail(error);
      prompt.value ||= content;
    }
    announce(signal.aborted ? "Stopped" : "");
  }
  if (turn.text) earlier.push(question, { role: "assistant", content: turn.text });
  running = null;
  updateComposer();
}

async function connect() {
  byId("offline").hidden = true;
  try {
    model = await describeModel();
  } catch (error) {
    byId("offline").firstElementChild.replaceWith(problem(error));
    byId("offline").hidden = false;
    return;
  }
  offerDecoders(model.meta.decoders);
  welcome(model, (example) => {
    ask(example);
    focusPrompt();
  });
  updateComposer();
  focusPrompt();
}

/** Not on a touch screen, whose keyboard would cover the answer. */
function focusPrompt() {
  if (!matchMedia("(pointer: coarse)").matches) prompt.focus();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || send.disabled) return;
  const content = prompt.value.trim();
  prompt.value = "";
  ask(content);
};
prompt.oninput = updateComposer;
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
stop.onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) running?.abort();
};
byId("new-chat").onclick = () => {
  running?.abort();
  history = [];
  byId("thread").replaceChildren();
  byId("scroller").scrollTop = 0;
  focusPrompt();
};
byId("reconnect").onclick = connect;
connect();
