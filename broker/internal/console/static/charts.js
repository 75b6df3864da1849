// Charts of what this tab has seen. Nodes keep no history, so a line starts when its page is opened, and has a gap
// wherever the tab was not looking.

import { h, svg } from "./dom.js";
import { count, duration, rate, short } from "./format.js";
import { card, toned } from "./parts.js";

/** @import {Rates} from "./types.js" */
/** @typedef {{at: number, value: number | null, spell: number}} Sample */

const shortest = 60_000;
const longest = 15 * 60_000;
const maxSeries = 1000;

/** @type {Map<string, Sample[]>} */
const series = new Map();
let spell = 0;

/** Keeps the next samples from being joined to the last. */
export function interrupt() {
  spell++;
}

/** @param {string} key @param {number | null} value */
function record(key, value) {
  const at = Date.now();
  const samples = [...(series.get(key) ?? []).filter((s) => at - s.at <= longest), { at, value, spell }];
  series.delete(key); // so that the first key is the one longest unused
  series.set(key, samples);
  if (series.size > maxSeries) series.delete(series.keys().next().value ?? "");
  return samples;
}

/** Fits lines into a box of 100 by 100, from zero up to a round figure. @param {Sample[][]} lines */
function plot(lines) {
  const now = Date.now();
  const all = lines.flat();
  const span = Math.max(1, Math.ceil((now - Math.min(...all.map((s) => s.at))) / shortest)) * shortest;
  const peak = Math.max(1, ...all.map((s) => s.value ?? 0));
  const power = 10 ** Math.floor(Math.log10(peak));
  const top = power * ([1, 2, 4, 6, 8].find((n) => n * power >= peak) ?? 10);
  const paths = lines.flatMap((samples, i) => {
    const steps = samples.map((s, j) => {
      if (s.value === null) return "";
      const joined = samples[j - 1]?.spell === s.spell && samples[j - 1]?.value !== null;
      const point = `${(100 - (100 * (now - s.at)) / span).toFixed(2)} ${(100 - (100 * s.value) / top).toFixed(2)}`;
      return joined ? `L${point}` : `M${point}h0`;
    });
    const latest = steps.at(-1)?.replace(/^L(.*)/, "M$1h0");
    return [svg("path", { class: `line-${i}`, d: steps.join("") }), svg("path", { class: `line-${i} latest`, d: latest })];
  });
  return { span, top, paths };
}

const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" };

/**
 * Takes a sample of each line, and draws them.
 * @param {string} subject @param {string} title @param {typeof count} format @param {Record<string, number | null>} lines
 */
export function chart(subject, title, format, lines) {
  const named = Object.entries(lines);
  const { span, top, paths } = plot(named.map(([name, value]) => record(`${subject} ${title} ${name}`, value)));
  return card(
    title,
    named.map(([name, value], i) => toned(`legend line-${i}`, `${name} `, h("b", {}, format(value)))),
    h(
      "div",
      { class: "chart" },
      h(
        "div",
        { class: "scale" },
        [top, top / 2, 0].map((n) => h("span", {}, short(n))),
      ),
      svg("svg", box, svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }), paths),
      h("div", { class: "span" }, h("span", {}, `${duration(span)} ago`), h("span", {}, "now")),
    ),
  );
}

/**
 * @param {string} subject @param {Rates & {backlog: number, replicationBacklog: number}} load
 * @param {boolean} [partial] A sum that lacks some topics is not drawn: it would look like a fall.
 */
export function loadCharts(subject, load, partial) {
  /** @param {number} n */
  const known = (n) => (partial ? null : n);
  return [
    chart(subject, "Messages a second", rate, { in: known(load.msgRateIn), out: known(load.msgRateOut) }),
    chart(subject, "Backlog, in entries", count, { subscriptions: known(load.backlog), "other regions": known(load.replicationBacklog) }),
  ];
}

/** A figure of a table, after its own small chart. @param {string} key @param {number} value @param {typeof count} format */
export function trend(key, value, format) {
  const samples = record(key, value);
  const moving = samples.length > 1 && samples.some((s) => s.value);
  return toned(value ? "trend" : "trend quiet", svg("svg", { ...box, class: "spark" }, moving && plot([samples]).paths), format(value));
}

/** @param {number} share From 0 to 1. */
export function meter(share) {
  const percent = Math.round(100 * share);
  const bar = svg("svg", { ...box, class: `meter ${share > 0.85 ? "warn" : "line-0"}` }, svg("rect", { width: percent, height: 100 }));
  return [bar, toned("share", `${percent}%`)];
}
