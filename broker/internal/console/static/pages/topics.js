import { loadCharts, trend } from "../charts.js";
import { bytes, count, counted, rate } from "../format.js";
import { card, link, note, offsetOf, pager, pageSize, partialNotice, row, table, toned, topicLink } from "../parts.js";
import { href, varied } from "../place.js";

/** @import {Child, Load, Page, Place, TopicList} from "../types.js" */
/** @import {Column} from "../parts.js" */

/** The way down to a namespace. @param {string} tenant @param {string} [namespace] */
export const trailTo = (tenant, namespace) => [
  link(href(["topics"]), "Topics"),
  [" / ", link(href(["topics"], { tenant }), tenant)],
  namespace && [" / ", link(href(["topics"], { namespace }), namespace.slice(tenant.length + 1))],
];

/** @param {Place} place @param {string} order @returns {Column<unknown>["sort"]} */
export const sortBy = (place, order) => ({
  to: varied(place, { sort: order, offset: undefined }),
  now: (place.query.sort ?? "name") === order && (order === "name" ? "ascending" : "descending"),
});

/** @template {Load} T @param {Place} place @param {(row: T) => string} key @returns {Column<T>[]} */
export const loadColumns = (place, key) => [
  { name: "In/s", kind: "number", sort: sortBy(place, "msgRateIn"), cell: (l) => trend(`${key(l)} in`, l.msgRateIn, rate) },
  { name: "Out/s", kind: "number", sort: sortBy(place, "msgRateOut"), cell: (l) => rate(l.msgRateOut) },
  { name: "Backlog", kind: "number", sort: sortBy(place, "backlog"), cell: (l) => trend(`${key(l)} backlog`, l.backlog, count) },
  { name: "To copy", kind: "number", sort: sortBy(place, "replicationBacklog"), cell: (l) => count(l.replicationBacklog) },
  { name: "Stored", kind: "number", sort: sortBy(place, "storageSize"), cell: (l) => bytes(l.storageSize) },
  { name: "Producers", kind: "number", cell: (l) => count(l.producerCount) },
  { name: "Consumers", kind: "number", cell: (l) => count(l.consumerCount) },
];

/** @param {Place} place @returns {Page} */
export function topicsPage(place) {
  const { search, sort, namespace, tenant = namespace?.split("/")[0] } = place.query;
  return {
    title: tenant ? `Topics of ${namespace ?? tenant}` : "Topics",
    trail: tenant && trailTo(tenant, namespace),
    search: "topics, subscriptions and clients",
    async load(get) {
      /** @type {TopicList} */
      const list = await get("geminga/v1/topics", { search, sort, tenant, namespace, offset: offsetOf(place), limit: pageSize });
      const none = search ? "No topic, subscription or client has that in its name." : "There is no topic here that you may see.";
      return [
        partialNotice(list.partial),
        row(loadCharts(JSON.stringify([tenant, namespace, search]), list.total, list.partial)),
        card(
          counted(list.total.topics, "topic"),
          pager(place, list.total.topics),
          table(list.topics, none, [
            { name: "Topic", kind: "text", sort: sortBy(place, "name"), cell: (t) => [topicLink(t.topic), note(t.matches?.join(", "))] },
            ...loadColumns(place, (/** @type {TopicList["topics"][0]} */ t) => t.topic),
            { name: "Broker", cell: (t) => t.node ?? toned("quiet", "not used yet") },
          ]),
        ),
      ];
    },
  };
}
