// A topic's rates, subscriptions, clients and peers.

import { loadCharts, trend } from "../charts.js";
import { ago, byteRate, bytes, count, counted, moment, rate } from "../format.js";
import { card, link, note, pageSize, row, searched, state, table, tag, tiles } from "../parts.js";
import { href } from "../place.js";
import { atRisk, lagColumns } from "./overview.js";

/** @import {Child, Client, Get, Place, Stats, Subscription} from "../types.js" */
/** @import {Column} from "../parts.js" */
/** @import {Topic} from "../place.js" */

/** @param {Get} get @param {Topic} topic */
export const partitionsOf = async (get, topic) =>
  /** @type {{partitions: number}} */ (await get(`${topic.pulsarRoute}/partitions`)).partitions;

/** @param {number[]} figures */
const sum = (figures) => figures.reduce((a, b) => a + b, 0);

/** @template T @param {Record<string, T>} all */
const named = (all) => Object.entries(all).map(([name, value]) => ({ name, ...value }));

/** @type {import("./topic.js").View} */
export async function activity(get, topic, place) {
  const partitions = await partitionsOf(get, topic);
  /** @type {Stats} */
  const stats = await get(`${topic.pulsarRoute}/${partitions ? "partitioned-stats" : "stats"}`, { perPartition: "false" });
  const subscriptions = named(stats.subscriptions).sort((a, b) => b.msgBacklog - a.msgBacklog);
  const peers = named(stats.replication);
  const backlog = sum(subscriptions.filter((s) => s.isDurable).map((s) => s.msgBacklog));
  const toPartitions = href(["topics"], { namespace: topic.namespace, search: `/${topic.local}-partition-` });
  return [
    tiles([
      ["In", `${rate(stats.msgRateIn)}/s`, byteRate(stats.msgThroughputIn)],
      ["Out", `${rate(stats.msgRateOut)}/s`, byteRate(stats.msgThroughputOut)],
      ["Backlog", count(backlog), `entries, over ${bytes(stats.backlogSize)}`],
      ["Stored", bytes(stats.storageSize), "one copy"],
      ["Last published here", ago(stats.lastPublishTimeStamp)],
      peers.length > 0 && atRisk(stats),
      partitions > 0 && ["Partitions", link(toPartitions, count(partitions))],
    ]),
    row(loadCharts(topic.name, { ...stats, backlog, replicationBacklog: sum(peers.map((p) => p.replicationBacklog)) })),
    subscriptionList(topic, place, subscriptions),
    consumerList(place, subscriptions),
    list(place, "producer", stats.publishers, (p) => [p.producerName, p.address], [
      { name: "Producer", kind: "text", cell: (p) => p.producerName },
      { name: "Access", cell: (p) => p.accessMode },
      { name: "In/s", kind: "number", cell: (p) => rate(p.msgRateIn) },
      { name: "Bytes in", kind: "number", cell: (p) => byteRate(p.msgThroughputIn) },
      ...clientColumns,
    ]),
    peers.length > 0 &&
      card(
        "Replication",
        null,
        table(peers, "", [
          { name: "Region", cell: (p) => p.name },
          {
            name: "Stream",
            kind: "text",
            cell: (p) => [p.connected ? state("good", "connected") : state("bad", "not connected"), note(p.missing ?? p.waiting)],
          },
          ...lagColumns,
        ]),
      ),
  ];
}

/**
 * One card of the page, cut short if it is long. The search finds the rest.
 * @template T @param {Place} place @param {string} noun @param {T[]} all @param {(row: T) => unknown[]} texts @param {Column<T>[]} columns
 */
function list(place, noun, all, texts, columns) {
  const rows = searched(place, all, texts).slice(0, pageSize);
  const aside = rows.length < all.length && `${count(rows.length)} of ${count(all.length)} shown`;
  return card(counted(all.length, noun), aside, all.length > 0 && table(rows, "None has that in its name.", columns));
}

/** @type {Column<Client>[]} */
const clientColumns = [
  { name: "Address", cell: (c) => c.address },
  { name: "Client", kind: "text", cell: (c) => c.clientVersion },
  { name: "Since", cell: (c) => moment(c.connectedSince) },
];

/** @param {Subscription} s @returns {Child} */
function subscriptionState(s) {
  if (s.blockedSubscriptionOnUnackedMsgs) return state("warn", "too many unacked");
  if (s.consumers.length === 0) return state(s.msgBacklog > 0 ? "warn" : "quiet", "no consumer");
  return state("good", counted(s.consumers.length, "consumer"));
}

/** @param {Topic} topic @param {Place} place @param {(Subscription & {name: string})[]} subscriptions */
const subscriptionList = (topic, place, subscriptions) =>
  list(place, "subscription", subscriptions, (s) => [s.name, ...s.consumers.map((c) => c.consumerName)], [
    { name: "Subscription", kind: "text", cell: (s) => link(topic.href("peek", { subscription: s.name }), s.name) },
    { name: "State", cell: subscriptionState },
    { name: "Type", cell: (s) => [tag(s.type), s.isReplicated && tag("replicated"), !s.isDurable && tag("not durable")] },
    { name: "Backlog", kind: "number", cell: (s) => trend(`${topic.name} subscription ${s.name}`, s.msgBacklog, count) },
    {
      name: "Not copied",
      cell: (s) =>
        Object.entries(s.ackSync ?? {}).map(([region, p]) => p.missingBacklog > 0 && tag(`${region} lacks ${count(p.missingBacklog)}`)),
    },
    { name: "Delayed", kind: "number", cell: (s) => count(s.msgDelayed) },
    { name: "Unacked", kind: "number", cell: (s) => count(s.unackedMessages) },
    { name: "Out/s", kind: "number", cell: (s) => rate(s.msgRateOut) },
    { name: "Redelivered/s", kind: "number", cell: (s) => rate(s.msgRateRedeliver) },
    { name: "Last ack", kind: "number", cell: (s) => ago(s.lastAckedTimestamp) },
  ]);

/** @param {Place} place @param {(Subscription & {name: string})[]} subscriptions */
function consumerList(place, subscriptions) {
  const consumers = subscriptions.flatMap((s) => s.consumers.map((c) => ({ subscription: s.name, ...c })));
  return list(place, "consumer", consumers, (c) => [c.consumerName, c.subscription, c.address], [
    {
      name: "Consumer",
      kind: "text",
      cell: (c) => [c.consumerName, c.blockedConsumerOnUnackedMsgs && note(state("warn", "too many unacked"))],
    },
    { name: "Subscription", kind: "text", cell: (c) => c.subscription },
    { name: "Out/s", kind: "number", cell: (c) => rate(c.msgRateOut) },
    { name: "Unacked", kind: "number", cell: (c) => count(c.unackedMessages) },
    { name: "Permits", kind: "number", cell: (c) => count(c.availablePermits) },
    ...clientColumns,
  ]);
}
