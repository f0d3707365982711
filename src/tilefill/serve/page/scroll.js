// Keeps the place where text is appearing in view, unless the reader has gone back.

import { byId } from "./dom.js";

const NEAR_PIXELS = 24;
const [scroller, thread] = ["scroller", "thread"].map(byId);
let following = true;
let lastTop = 0;

/** As far as the middle, so that neither masks nor a long list of candidates push the text out of sight. */
export function follow() {
  following = true;
  const text = thread.lastElementChild?.querySelector(".text");
  if (!text) return;
  const edge = (text.querySelector(".masked") ?? text).getBoundingClientRect().bottom;
  const view = scroller.getBoundingClientRect();
  scroller.scrollTop += Math.max(0, edge - view.top - view.height / 2);
}

scroller.onscroll = () => {
  const nearEnd = scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop < NEAR_PIXELS;
  following = nearEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
// A replay or an opened list should grow under the pointer, and not move away from it.
for (const action of ["click", "input"]) thread.addEventListener(action, () => (following = false), true);
new MutationObserver(() => following && follow()).observe(thread, { childList: true, subtree: true });
