import { loadCharts } from "../charts.js";
import { h } from "../dom.js";
import { byteRate, bytes, count, counted, duration, moment, rate } from "../format.js";
import { linkState, regionMap } from "../map.js";
import { card, link, notice, row, state, table, tiles, topicLink } from "../parts.js";
import { href } from "../place.js";
import { nodeTable } from "./nodes.js";

/** @import {Failover, Lag, Page, Region, Status, TopicList} from "../types.js" */
/** @import {Column} from "../parts.js" */

/** @returns {Page} */
export const overviewPage = () => ({
  title: "Overview",
  async load(get) {
    /** @type {[Status, TopicList]} */
    const [status, list] = await Promise.all([get("geminga/v1/status"), get("geminga/v1/topics", { sort: "backlog", limit: 5 })]);
    const here = /** @type {Region} */ (status.regions.find((r) => r.state === "local"));
    const peers = status.regions.filter((r) => r !== here);
    const charts = loadCharts("region", list.total, list.partial);
    const map = peers.length > 0 && card("Regions", `as ${here.name} sees them`, regionMap(status, here, peers));
    return [
      verdict(status),
      figures(list, peers.length > 0 && here),
      map ? row(map, h("div", { class: "stack" }, charts)) : row(charts),
      peers.length > 0 && card("Links", "rates over the last 10 to 20 s", linkTable(peers)),
      !!status.failovers?.length && card("Failover", "the latest move of each namespace", failoverTable(status.failovers)),
      row(card("Nodes", link(href(["nodes"]), "More"), nodeTable(status)), backlogs(list)),
    ];
  },
});

/** @param {Status} status */
export function verdict({ healthy, problems, notices = [] }) {
  const headline = h("b", { role: "status" }, healthy ? "All is well" : counted(problems.length, "problem"));
  return notice(
    healthy ? "good" : "bad",
    headline,
    !healthy &&
      h(
        "ul",
        {},
        problems.map((p) => h("li", {}, p)),
      ),
    ...notices.map((text) => h("p", {}, `Note: ${text}.`)),
  );
}

/** @param {TopicList} list @param {Region | false} here */
function figures({ total, partial }, here) {
  const least = partial ? "≥ " : "";
  return tiles([
    ["Topics", least + count(total.topics), `${counted(total.producerCount, "producer")}, ${counted(total.consumerCount, "consumer")}`],
    ["In", `${least}${rate(total.msgRateIn)}/s`, byteRate(total.msgThroughputIn)],
    ["Out", `${least}${rate(total.msgRateOut)}/s`, byteRate(total.msgThroughputOut)],
    ["Backlog", least + count(total.backlog), `entries, in ${counted(total.subscriptionCount, "subscription")}`],
    ["Stored", least + bytes(total.storageSize), "one copy"],
    here && atRisk(here),
  ]);
}

/**
 * The tile of what losing this region would lose.
 * @param {{onlyHere?: {backlogMessages: number | null}, subscriptionsOnlyHere?: number, backlogOnlyHere?: number}} exposure
 * @returns {[string, string, string]}
 */
export function atRisk({ onlyHere, subscriptionsOnlyHere, backlogOnlyHere }) {
  const subscriptions = subscriptionsOnlyHere
    ? `, and ${counted(subscriptionsOnlyHere, "subscription")} with a backlog of ${count(backlogOnlyHere)}`
    : "";
  return ["At risk", count(onlyHere?.backlogMessages), `messages only here${subscriptions}`];
}

/** @type {Column<Lag>[]} */
export const lagColumns = [
  { name: "Out/s", kind: "number", cell: (l) => rate(l.msgRateOut) },
  { name: "Bytes out", kind: "number", cell: (l) => byteRate(l.msgThroughputOut) },
  { name: "In/s", kind: "number", cell: (l) => rate(l.msgRateIn) },
  { name: "Bytes in", kind: "number", cell: (l) => byteRate(l.msgThroughputIn) },
  { name: "Unsent", kind: "number", cell: (l) => count(l.backlogMessages) },
  { name: "Size", kind: "number", cell: (l) => bytes(l.backlogBytes) },
  { name: "Oldest", kind: "number", cell: (l) => duration(l.oldestAgeMillis) },
  { name: "To come", kind: "number", cell: (l) => count(l.incomingBacklog) },
];

/** Links to another region's console, if its address is a web address. @param {Region} region */
const regionName = ({ name, http }) =>
  http && /^https?:\/\//.test(http) ? h("a", { href: `${http.replace(/\/$/, "")}/console/`, title: `The console of ${name}` }, name) : name;

/** @param {Region[]} peers */
const linkTable = (peers) =>
  table(peers, "", [
    { name: "Region", cell: regionName },
    { name: "Link", cell: (r) => state(...linkState(r)) },
    { name: "Round trip", kind: "number", cell: (r) => duration(r.state === "up" ? r.roundTripMillis : null) },
    ...lagColumns,
  ]);

/** @param {Failover[]} failovers */
const failoverTable = (failovers) =>
  table(failovers, "", [
    { name: "Namespace", cell: (f) => f.namespace },
    { name: "Served in", cell: (f) => f.home },
    { name: "Last move", cell: ({ last }) => (last ? `${last.from} to ${last.to}, ${last.stage}` : "–") },
    { name: "Time", cell: ({ last }) => (last ? moment(last.time) : "–") },
    { name: "Cause", kind: "text", cell: (f) => f.why ?? "–" },
  ]);

/** @param {TopicList} list */
const backlogs = ({ topics, partial }) =>
  card(
    "Largest backlogs",
    link(href(["topics"], { sort: "backlog" }), "More"),
    table(
      topics.filter((t) => t.backlog > 0),
      partial ? "Not every topic could be counted." : "No subscription has a backlog.",
      [
        { name: "Topic", kind: "text", cell: (t) => topicLink(t.topic) },
        { name: "Consumers", kind: "number", cell: (t) => count(t.consumerCount) },
        { name: "Entries", kind: "number", cell: (t) => count(t.backlog) },
      ],
    ),
  );
