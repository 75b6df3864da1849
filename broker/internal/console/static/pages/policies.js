// A topic's policies: what holds, why, and who changed it.

import { h } from "../dom.js";
import { bytes, count, duration, moment } from "../format.js";
import { card, choices, searched, step, table, tag, toned } from "../parts.js";
import { varied } from "../place.js";
import { conflictTable } from "./conflicts.js";

/** @import {Change, Child, Conflict, Policy} from "../types.js" */
/** @import {Column} from "../parts.js" */

/** @param {number} unit In milliseconds. @returns {(n: number) => string} */
const timeIn = (unit) => (n) => (n < 0 ? "no limit" : duration(n * unit));

/** How to read the numbers that are not plain counts, by the name of the policy or of its field. @type {[RegExp, (n: number) => string][]} */
const units = [
  [/^messageTTL$/, (n) => (n ? duration(n * 1000) : "none")],
  [/^subscriptionExpirationTime$/, (n) => (n ? duration(n * 60_000) : "never")],
  [/^(maxMessageSize|limitSize|limit)$/, (n) => (n > 0 ? bytes(n) : "no limit")],
  [/^compactionThreshold$/, (n) => (n ? bytes(n) : "never")],
  [/^limitTime$/, timeIn(1000)],
  [/^retentionTimeInMinutes$/, (n) => (n > 0 ? `${count(n)} (${duration(n * 60_000)})` : n < 0 ? "no limit" : "0")],
  [/^retentionSizeInMB$/, (n) => (n < 0 ? "no limit" : count(n))],
  [/^max|ThrottlingRate/, (n) => (n > 0 ? count(n) : "no limit")],
];

/** @param {string} name @param {unknown} value @returns {string} */
function plain(name, value) {
  if (typeof value === "number") return (units.find(([pattern]) => pattern.test(name))?.[1] ?? count)(value);
  if (Array.isArray(value)) return value.join(", ") || "none";
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** @param {string} name @param {unknown} value @returns {Child} */
function shown(name, value) {
  if (value === null) return toned("quiet", "removed");
  if (typeof value !== "object" || Array.isArray(value)) return plain(name, value);
  return Object.entries(value).map(([key, inner], i) => h("span", {}, i > 0 && ", ", toned("quiet", `${key} `), plain(key, inner)));
}

/** @param {string} level */
const levelTag = (level) => tag(level === "local" || level === "global" ? `topic, ${level}` : level, level);

/** @type {Column<Policy>[]} */
const policyColumns = [
  { name: "Policy", kind: "text", cell: (p) => p.name },
  { name: "In force here", kind: "text", cell: (p) => shown(p.name, p.value) },
  { name: "From", cell: (p) => levelTag(p.level) },
  { name: "Overrides", kind: "text", cell: (p) => p.overrides.map((o) => h("div", {}, levelTag(o.level), " ", shown(p.name, o.value))) },
];

/** @type {import("./topic.js").View} */
export async function policies(get, topic, place) {
  /** @type {Policy[]} */
  const all = await get(`${topic.ownRoute}/policies`);
  const found = searched(place, all, (p) => [p.name, p.level]);
  return [
    card(
      "Set",
      "local holds over global, then namespace, tenant and default",
      table(
        found.filter((p) => p.level !== "default"),
        "None.",
        policyColumns,
      ),
    ),
    card(
      "Left at the region's defaults",
      "a policy that is not listed sets no limit",
      table(
        found.filter((p) => p.level === "default"),
        "None.",
        policyColumns.slice(0, 2),
      ),
    ),
  ];
}

/** @type {import("./topic.js").View} */
export async function history(get, topic, place, caller) {
  /** @type {{changes: Change[], before?: number}} */
  const { changes, before } = await get(`${topic.ownRoute}/history`, { before: place.query.before });
  /** @type {Conflict[] | false} */
  const conflicts = caller.superuser && (await get("geminga/v1/conflicts"));
  const subjects = [topic.name, topic.whole, `namespace/${topic.namespace}`, `tenant/${topic.tenant}`];
  const paged = before || place.query.before;
  return [
    card(
      "Changes to this topic's own policies",
      paged
        ? choices("Go to", step("Latest", varied(place, { before: undefined })), step("Earlier", !!before && varied(place, { before })))
        : "kept for 90 days",
      table(changes, paged ? "There are none in this part of the namespace's events." : "There are none.", [
        { name: "When", cell: (c) => moment(c.time) },
        { name: "Where", cell: (c) => c.region },
        { name: "Who", cell: (c) => c.changedBy || toned("quiet", "not authenticated") },
        { name: "Scope", cell: (c) => levelTag(c.global ? "global" : "local") },
        { name: "Change", kind: "text", cell: changeText },
      ]),
    ),
    conflicts &&
      card(
        "Conflicts",
        "of this topic, its namespace and its tenant",
        conflictTable(conflicts.filter((c) => subjects.includes(c.subject))),
      ),
  ];
}

/** @param {Change} change */
function changeText({ policies }) {
  const lines = Object.entries(policies).map(([name, value]) => h("div", {}, h("b", {}, name), " ", shown(name, value)));
  return lines.length > 0 ? lines : "The topic was deleted here, and its global policies stopped holding";
}
