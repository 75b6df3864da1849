import { meter, trend } from "../charts.js";
import { count, counted, rate } from "../format.js";
import { card, state, table, tag } from "../parts.js";

/** @import {Child, Member, Page, Status} from "../types.js" */
/** @import {Column} from "../parts.js" */

/** A node that is down has no load to tell of. @param {(node: Member) => Child} cell @returns {typeof cell} */
const ifAlive = (cell) => (node) => (node.alive ? cell(node) : "?");

/** @param {Member} n */
const nodeState = (n) => [
  n.alive ? state("good", "up") : state("bad", "down"),
  n.load.overloaded && state("warn", "overloaded"),
  n.draining && state("warn", "draining"),
];

/** @param {Status} status @param {Column<Member>[]} [more] */
export const nodeTable = (status, more = []) =>
  table(status.nodes, "No node has joined.", [
    { name: "Node", cell: (n) => n.name },
    { name: "State", cell: nodeState },
    { name: "CPU", kind: "number", cell: ifAlive((n) => meter(n.load.cpu)) },
    { name: "Machine's memory", kind: "number", cell: ifAlive((n) => meter(n.load.memory)) },
    { name: "Topics", kind: "number", cell: ifAlive((n) => count(n.load.topics)) },
    ...more,
  ]);

/** @returns {Page} */
export const nodesPage = () => ({
  title: "Nodes",
  async load(get) {
    /** @type {Status} */
    const status = await get("geminga/v1/status");
    return card(
      `${status.nodes.filter((n) => n.alive).length} of ${counted(status.nodes.length, "node")} up`,
      "load as each node last gossiped it",
      nodeTable(status, [
        { name: "Messages/s", kind: "number", cell: ifAlive((n) => trend(`node ${n.name}`, n.load.rate, rate)) },
        { name: "Bundles", kind: "number", cell: (n) => count(n.bundles) },
        { name: "Ledgers", kind: "number", cell: (n) => count(status.ledgersUnknown ? null : n.ledgers) },
        { name: "Roles", cell: (n) => [n.broker && tag("broker"), n.bookie && tag("bookie")] },
        { name: "Rack", cell: (n) => n.rack || "–" },
        { name: "Address", cell: (n) => n.address },
      ]),
    );
  },
});
