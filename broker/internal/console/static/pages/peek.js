// One entry of a topic. Looking subscribes to nothing and acknowledges nothing.

import { failedWith } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, counted, moment, sentence } from "../format.js";
import { card, choices, empty, facts, link, notice, pageSize, step, toned } from "../parts.js";
import { topicNamed, varied, wholeNumber } from "../place.js";
import { partitionsOf } from "./activity.js";

/** @import {Entry, Message} from "../types.js" */

/** @type {import("./topic.js").View} */
export async function peek(get, topic, place) {
  const partitions = await partitionsOf(get, topic);
  const partition = wholeNumber(place.query.partition, 0);
  const log = partitions ? topicNamed(`${topic.name}-partition-${partition}`) : topic;
  /** @type {string[]} */
  const subscriptions = await get(`${log.pulsarRoute}/subscriptions`);
  const { subscription, from = "latest" } = place.query;
  const position = wholeNumber(place.query.position, 1);
  // The API unescapes a subscription's name twice, as Pulsar's does.
  const route = subscription ? `subscription/${encodeURIComponent(encodeURIComponent(subscription))}/messages` : "messages";
  /** @type {Entry | Error} */
  let entry;
  try {
    entry = await get(`${log.ownRoute}/${route}`, { initialPosition: from, messagePosition: position });
  } catch (error) {
    if (!failedWith(error, 403, 404, 405, 422)) throw error;
    entry = /** @type {Error} */ (error);
  }

  /** @param {{from?: string, subscription?: string}} source */
  const start = (source) => varied(place, { from: undefined, subscription: undefined, position: undefined, ...source });
  const back = position > 1 && varied(place, { position: position - 1 });
  const on = !failedWith(entry, 404) && varied(place, { position: position + 1 });
  const backwards = !subscription && from === "latest";
  return [
    partitions > 0 &&
      choices(
        `Partition ${partition} of 0–${partitions - 1}`,
        step("Lower", partition > 0 && varied(place, { partition: partition - 1, position: undefined })),
        step("Higher", partition < partitions - 1 && varied(place, { partition: partition + 1, position: undefined })),
      ),
    h(
      "div",
      { class: "spread" },
      choices(
        "Start at",
        link(start({}), "Latest", backwards),
        link(start({ from: "earliest" }), "Earliest", !subscription && !backwards),
        subscriptions
          .slice(0, pageSize)
          .map((name) => link(start({ subscription: name }), [toned("quiet", "backlog of "), name], name === subscription)),
      ),
      choices(`Entry ${count(position)} from there`, step("Older", backwards ? on : back), step("Newer", backwards ? back : on)),
    ),
    ...(entry instanceof Error
      ? [failedWith(entry, 404) ? empty("There is no message here.") : notice("warn", sentence(entry))]
      : entryCards(entry)),
  ];
}

/** @param {Entry} entry */
function entryCards(entry) {
  const listed = entry.messages.length < entry.count ? `, of which ${entry.messages.length} shown` : "";
  return [
    card(
      `Entry ${entry.id}`,
      counted(entry.count, "message") + listed,
      facts([
        ["Published", moment(entry.publishTime)],
        ["Due", entry.deliverAt && moment(entry.deliverAt)],
        ["Producer", entry.producer],
        ["Copied from", entry.replicatedFrom],
        ["Encrypted", entry.encrypted && "Yes: it is shown as it is stored"],
        ["Chunked", entry.chunked && "Yes: this is one part of a larger message"],
      ]),
    ),
    ...entry.messages.map(messageCard),
  ];
}

/** @param {Message} m */
const messageCard = (m) =>
  card(
    `Message ${m.index}`,
    [bytes(m.size), m.payloadBase64 && ", not UTF-8", m.truncated && ", cut short"],
    facts([
      ["Key", m.key !== undefined && h("code", {}, m.key)],
      ["Event time", m.eventTime && moment(m.eventTime)],
      [
        "Properties",
        Object.keys(m.properties).length > 0 &&
          Object.entries(m.properties).map(([key, value]) => h("div", {}, h("code", {}, toned("quiet", `${key} = `), value))),
      ],
    ]),
    m.size > 0 ? h("pre", {}, m.payload ?? hexDump(m.payloadBase64 ?? "")) : empty(m.null ? "It has no value." : "Its payload is empty."),
  );

/** @param {string} base64 */
function hexDump(base64) {
  const lines = atob(base64).match(/.{1,16}/gs) ?? [];
  /** @param {number} n @param {number} digits */
  const hex = (n, digits) => n.toString(16).padStart(digits, "0");
  return lines
    .map(
      (line, i) =>
        `${hex(16 * i, 4)}  ${[...line]
          .map((c) => hex(c.charCodeAt(0), 2))
          .join(" ")
          .padEnd(47)}  ${line.replace(/[^ -~]/g, ".")}`,
    )
    .join("\n");
}
