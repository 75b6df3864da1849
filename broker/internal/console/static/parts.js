// What pages are made of.

import { h } from "./dom.js";
import { count } from "./format.js";
import { topicNamed, varied, wholeNumber } from "./place.js";

/** @import {Child, Place} from "./types.js" */
/** @typedef {"good" | "warn" | "bad" | "quiet"} Tone */

export const pageSize = 50;

/** @param {string} tone @param {...Child} children */
export const toned = (tone, ...children) => h("span", { class: tone }, ...children);

/** @param {Tone} tone @param {string} word */
export const state = (tone, word) => toned(`state ${tone}`, word);

/** @param {string} word @param {string} [kind] */
export const tag = (word, kind = "") => toned(`tag ${kind}`, word);

/** @param {...Child} children */
export const note = (...children) => h("small", {}, ...children);

/** @param {...Child} children */
export const empty = (...children) => h("p", { class: "empty" }, ...children);

/** @param {Tone} tone @param {...Child} children */
export const notice = (tone, ...children) => h("div", { class: `notice ${tone}` }, ...children);

/** @param {...Child} cards */
export const row = (...cards) => h("div", { class: "row" }, ...cards);

/** @param {string} title @param {Child} aside @param {...Child} body */
export const card = (title, aside, ...body) =>
  h("section", { class: "card", "aria-label": title }, h("div", { class: "top" }, h("h2", {}, title), h("span", {}, aside)), ...body);

/** @param {string} to @param {Child} text @param {boolean} [current] */
export const link = (to, text, current) => h("a", { href: to, "data-key": to, "aria-current": current && "true" }, text);

/** @param {string} name A topic's full name. @param {string} [view] */
export function topicLink(name, view) {
  const topic = topicNamed(name);
  const domain = topic.domain === "persistent" ? "" : `${topic.domain}://`;
  return link(topic.href(view), [toned("quiet", `${domain}${topic.namespace}/`), topic.local]);
}

/** @param {boolean} partial */
export const partialNotice = (partial) =>
  partial && notice("warn", "Some topics are missing from these figures: they are between owners, or their broker did not answer.");

/** @param {([label: string, value: Child, detail?: Child] | false)[]} figures */
export const tiles = (figures) =>
  h(
    "dl",
    { class: "card tiles" },
    figures.map((f) => f && h("div", {}, h("dt", {}, f[0]), h("dd", {}, f[1], note(f[2])))),
  );

/** Lists the pairs that have a value. @param {[Child, Child][]} pairs */
export const facts = (pairs) =>
  h(
    "dl",
    { class: "facts" },
    pairs.map(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : null)),
  );

/**
 * @template T
 * @typedef {object} Column
 * @property {string} name
 * @property {(row: T) => Child} cell
 * @property {"number" | "text"} [kind] Numbers are set right, and text may wrap.
 * @property {{to: string, now: "ascending" | "descending" | false}} [sort]
 */

/** @template T @param {T[]} rows @param {string} none What to say if there are no rows. @param {Column<T>[]} columns */
export function table(rows, none, columns) {
  if (rows.length === 0) return empty(none);
  const headings = columns.map(({ name, kind, sort }) => {
    const arrow = sort?.now && (sort.now === "ascending" ? " ↑" : " ↓");
    return h("th", { scope: "col", class: kind, "aria-sort": sort?.now }, sort ? h("a", { href: sort.to }, name, arrow) : name);
  });
  const lines = rows.map((r) =>
    h(
      "tr",
      {},
      columns.map((c) => h("td", { class: c.kind }, dimmed(c, c.cell(r)))),
    ),
  );
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, lines)));
}

/** Zeros recede, so that the eye finds the figures that are not. @param {{kind?: string}} column @param {Child} cell */
const dimmed = ({ kind }, cell) => (kind === "number" && typeof cell === "string" && /^0( |$)/.test(cell) ? toned("quiet", cell) : cell);

/** @param {string} label @param {...Child} links */
export const choices = (label, ...links) => h("nav", { class: "choices", "aria-label": label }, h("span", {}, label), ...links);

/** A link that stays in place, and keeps the focus, when it has nowhere to go. @param {string} text @param {string | false} to */
export const step = (text, to) => h("a", { href: to || location.hash, "aria-disabled": !to && "true", "data-key": text }, text);

/** @param {Place} place */
export const offsetOf = (place) => wholeNumber(place.query.offset, 0);

/** @param {Place} place @param {number} total */
export function pager(place, total) {
  const offset = offsetOf(place);
  if (total <= pageSize && offset === 0) return null;
  const end = Math.min(offset + pageSize, total);
  return choices(
    offset < total ? `${count(offset + 1)}–${count(end)} of ${count(total)}` : `${count(total)} in all`,
    step("Previous", offset > 0 && varied(place, { offset: Math.max(0, Math.min(offset, total) - pageSize) })),
    step("Next", end < total && varied(place, { offset: end })),
  );
}

/** The rows of a list that is paged here, not by the server. @template T @param {Place} place @param {T[]} rows */
export const pageOf = (place, rows) => rows.slice(offsetOf(place), offsetOf(place) + pageSize);

/** Keeps the rows that have every word of the search. @template T @param {Place} place @param {T[]} rows @param {(row: T) => unknown[]} texts */
export function searched(place, rows, texts) {
  const words = (place.query.search ?? "").toLowerCase().split(/\s+/);
  return rows.filter((r) => words.every((word) => texts(r).join(" ").toLowerCase().includes(word)));
}
