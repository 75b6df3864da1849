// Keeps a page fresh, and says so when it is not.

import { failedWith, request } from "./api.js";
import { interrupt } from "./charts.js";
import { byId, show } from "./dom.js";
import { ago, clock, sentence } from "./format.js";
import { empty, notice, state } from "./parts.js";
import { askToSignIn } from "./session.js";

/** @import {Page} from "./types.js" */

const interval = 2000;
const longestRest = 10_000;
/** An answer that takes this long is reported as late, while it is still awaited. */
const lateAfter = 5000;

const content = byId("content");

/** @type {Page | undefined} */
let page;
let reading = new AbortController();
let timer = 0;
let paused = false;
let readAt = 0;
let trouble = "";

/**
 * @param {Page} next
 * @param {boolean} same It is the last page with another query, so what is shown may stay until it is replaced.
 */
export function follow(next, same) {
  page = next;
  paused = false;
  interrupt();
  if (!same) {
    [readAt, trouble] = [0, ""];
    content.replaceChildren(empty("Loading…"));
  }
  read();
}

function stop() {
  reading.abort();
  clearTimeout(timer);
}

async function read() {
  stop();
  if (!page) return;
  reading = new AbortController();
  const { signal } = reading;
  const started = performance.now();
  timer = setTimeout(() => fail("The node is slow to answer."), lateAfter);
  describe();
  try {
    const children = await page.load((path, query) => request(path, query, signal));
    if (signal.aborted) return;
    show(content, children);
    [readAt, trouble] = [Date.now(), ""];
  } catch (error) {
    if (signal.aborted) return;
    if (failedWith(error, 401)) return leave(error);
    if (failedWith(error, 400, 403, 404, 405, 412, 422)) {
      // That is an answer, and what was shown before no longer holds.
      show(content, notice("warn", sentence(error)));
      [readAt, trouble] = [Date.now(), ""];
    } else {
      fail(sentence(error));
    }
  }
  stop();
  describe();
  // The slower the node, the longer the rest: an open console must not add to its trouble.
  const rest = trouble ? interval : Math.min(Math.max(interval, 4 * (performance.now() - started)), longestRest);
  if (trouble || !page.still) timer = setTimeout(() => document.hidden || read(), rest);
}

/** @param {unknown} refusal */
function leave(refusal) {
  stop();
  [page, trouble] = [undefined, ""];
  content.replaceChildren();
  describe();
  askToSignIn(refusal);
}

/** @param {string} reason */
function fail(reason) {
  trouble = reason;
  interrupt();
  if (!readAt) show(content, empty("Nothing to show yet."));
  describe();
}

function describe() {
  content.classList.toggle("stale", trouble !== "");
  byId("trouble").hidden = !trouble;
  show(
    byId("trouble"),
    trouble && `${trouble} ${readAt ? `What is shown is from ${clock(readAt)}. ` : ""}${paused ? "" : "Trying again."}`,
  );
  show(byId("freshness"), page && readAt > 0 && freshness(page));
  byId("pause").hidden = !page;
  show(byId("pause"), page?.still ? "Refresh" : paused ? "Resume" : "Pause");
}

/** @param {Page} shown */
function freshness(shown) {
  if (trouble) return state("warn", `Stale: read ${ago(readAt)}`);
  if (paused || shown.still) return state("quiet", `${paused ? "Paused" : "Read"} at ${clock(readAt)}`);
  return Date.now() - readAt > lateAfter ? state("quiet", `Read ${ago(readAt)}`) : state("good", `Live, ${clock(readAt)}`);
}

byId("pause").addEventListener("click", () => {
  paused = !paused && !page?.still;
  interrupt();
  if (paused) stop();
  else read();
  describe();
});

document.addEventListener("visibilitychange", () => {
  interrupt();
  if (!document.hidden && !paused && (trouble || !page?.still)) read();
});

setInterval(() => page && describe(), 1000);
