import { link, tag } from "../parts.js";
import { topicAt, topicNamed } from "../place.js";
import { activity } from "./activity.js";
import { topicLedgers } from "./ledgers.js";
import { peek } from "./peek.js";
import { history, policies } from "./policies.js";
import { trailTo } from "./topics.js";

/** @import {Caller, Child, Get, Page, Place} from "../types.js" */
/** @import {Topic} from "../place.js" */
/** @typedef {(get: Get, topic: Topic, place: Place, caller: Caller) => Promise<Child>} View */

/** @typedef {{name: string, load: View, forAdmins?: boolean, still?: boolean, search?: string}} Tab */

/** @type {[Tab, ...Tab[]]} */
const tabs = [
  { name: "Activity", load: activity, search: "subscriptions and clients" },
  { name: "Peek", load: peek, still: true },
  { name: "Policies", load: policies, forAdmins: true, search: "policies" },
  { name: "History", load: history, forAdmins: true, still: true },
  { name: "Ledgers", load: topicLedgers, forAdmins: true },
];

/** @param {Place} place @param {Caller} caller @returns {Page} */
export function topicPage(place, caller) {
  const topic = topicAt(place.path.slice(1));
  const whole = topicNamed(topic.whole);
  const tab = tabs.find((t) => t.name.toLowerCase() === place.path[5]) ?? tabs[0];
  const offered = tabs.filter((t) => !t.forAdmins || caller.superuser || caller.tenants.includes(topic.tenant));
  return {
    title: topic.local,
    trail: [
      ...trailTo(topic.tenant, topic.namespace),
      whole.name !== topic.name && [" / ", link(whole.href(), whole.local)],
      topic.domain !== "persistent" && [" ", tag(topic.domain)],
    ],
    tabs: offered.map((t) => link(topic.href(t.name.toLowerCase()), t.name, t === tab)),
    search: tab.search,
    still: tab.still,
    load: (get) => tab.load(get, topic, place, caller),
  };
}
