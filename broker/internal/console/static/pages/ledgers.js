import { bytes, count, counted } from "../format.js";
import { card, facts, link, note, notice, pageOf, pager, searched, state, table, tag, topicLink } from "../parts.js";
import { href } from "../place.js";

/** @import {Copy, Ledger, Page, Place} from "../types.js" */

/** @param {Ledger} ledger */
const stateText = (ledger) => ledger.state.toLowerCase().replace("_", " ");

/** The ledgers that lack a copy come first, and then the newest. @param {Place} place @param {Ledger[]} ledgers */
function ledgerList(place, ledgers) {
  const short = ledgers.filter((l) => l.underReplicated).length;
  ledgers.sort((a, b) => Number(b.underReplicated) - Number(a.underReplicated) || b.id - a.id);
  const size = bytes(ledgers.reduce((sum, l) => sum + l.bytes, 0));
  return [
    short > 0 && notice("warn", `For ${counted(short, "ledger")}, a bookie lacks entries or did not answer.`),
    card(
      `${counted(ledgers.length, "ledger")}, ${size}`,
      pager(place, ledgers.length),
      table(pageOf(place, ledgers), "There are none.", [
        { name: "Ledger", kind: "number", cell: (l) => link(href(["ledgers", String(l.id)]), String(l.id)) },
        { name: "Component", cell: (l) => l.component },
        { name: "Of", kind: "text", cell: (l) => [l.topic && topicLink(l.topic, "ledgers"), note(l.cursor)] },
        { name: "State", cell: stateText },
        { name: "Entries", kind: "number", cell: (l) => count(l.entries) },
        { name: "Size", kind: "number", cell: (l) => bytes(l.bytes) },
        { name: "Copies", cell: (l) => (l.underReplicated ? state("warn", "not all whole") : state("good", `${l.members.length} whole`)) },
        { name: "On", cell: (l) => l.members.map((node) => tag(node)) },
        { name: "Ack quorum", kind: "number", cell: (l) => `${l.ackQuorum} of ${l.writeQuorum}` },
      ]),
    ),
  ];
}

/** @type {import("./topic.js").View} */
export const topicLedgers = async (get, topic, place) => ledgerList(place, await get("geminga/v1/ledgers", { topic: topic.name }));

/** It is still, since listing them asks every bookie about each. @param {Place} place @returns {Page} */
export const ledgersPage = (place) => ({
  title: "Ledgers",
  search: "ids, topics, components and nodes",
  still: true,
  async load(get) {
    /** @type {Ledger[]} */
    const all = await get("geminga/v1/ledgers");
    return ledgerList(
      place,
      searched(place, all, (l) => [l.id, l.component, l.topic, l.cursor, ...l.members]),
    );
  },
});

/** @param {Copy["missing"]} ranges */
const rangesText = (ranges) => ranges?.map((range) => range.join("–")).join(", ") ?? "–";

/** @param {Copy} copy */
function copyState({ error, damaged, missing }) {
  if (error) return [state("quiet", "unknown"), note(error)];
  if (damaged) return state("bad", "damaged");
  return missing ? state("warn", "lacks entries") : state("good", "whole");
}

/** @param {string} id @returns {Page} */
export const ledgerPage = (id) => ({
  title: `Ledger ${id}`,
  trail: link(href(["ledgers"]), "Ledgers"),
  async load(get) {
    /** @type {Ledger & {copies: Copy[]}} */
    const ledger = await get(`geminga/v1/ledgers/${encodeURIComponent(id)}`);
    return [
      card(
        "Record",
        null,
        facts([
          ["Component", ledger.component],
          ["Topic", ledger.topic && topicLink(ledger.topic, "ledgers")],
          ["Cursor", ledger.cursor],
          ["Compacted to", ledger.compactedTo],
          ["State", stateText(ledger)],
          ["Holds", `${counted(ledger.entries, "entry", "entries")}, ${bytes(ledger.bytes)}`],
          ["Ack quorum", `${ledger.ackQuorum} of ${ledger.writeQuorum}`],
        ]),
      ),
      card(
        "Copies",
        "one of an open ledger may be a moment behind",
        table(ledger.copies, "There are none.", [
          { name: "Node", cell: (c) => c.node },
          { name: "State", kind: "text", cell: copyState },
          { name: "Entries", kind: "number", cell: (c) => count(c.error ? null : c.entries) },
          { name: "Missing", kind: "text", cell: (c) => rangesText(c.missing) },
          { name: "Damaged", kind: "text", cell: (c) => rangesText(c.damaged) },
        ]),
      ),
    ];
  },
});
