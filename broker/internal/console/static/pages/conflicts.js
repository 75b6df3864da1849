import { h } from "../dom.js";
import { counted, moment } from "../format.js";
import { card, note, pageOf, pager, searched, state, table, topicLink } from "../parts.js";

/** @import {Conflict, Page, Place, Version} from "../types.js" */

/** @param {Version} [version] */
const side = (version) => version && [h("code", {}, version.value), note(version.region, version.time && `, ${moment(version.time)}`)];

/** @param {Conflict[]} conflicts */
export const conflictTable = (conflicts) =>
  table(conflicts, "There are none.", [
    {
      name: "Subject",
      kind: "text",
      cell: (c) => [c.subject.includes("://") ? topicLink(c.subject, "history") : c.subject, note(c.field)],
    },
    { name: "Kind", cell: (c) => state(c.kind === "impossible" ? "warn" : "quiet", c.kind) },
    { name: "Lost", kind: "text", cell: (c) => side(c.lost) },
    { name: "Kept", kind: "text", cell: (c) => side(c.kept) },
    { name: "Why", kind: "text", cell: (c) => c.reason },
  ]);

/** @param {Place} place @returns {Page} */
export const conflictsPage = (place) => ({
  title: "Conflicts",
  search: "conflicts",
  async load(get) {
    /** @type {Conflict[]} */
    const all = await get("geminga/v1/conflicts");
    const found = searched(place, all, (c) => [c.subject, c.field, c.reason]);
    found.sort((a, b) => (b.foundAt ?? "").localeCompare(a.foundAt ?? ""));
    const aside = pager(place, found.length) ?? "changes that were accepted, and do not hold";
    return card(counted(found.length, "conflict"), aside, conflictTable(pageOf(place, found)));
  },
});
