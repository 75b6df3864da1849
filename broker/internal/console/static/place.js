// All that the user has chosen is in the address, after the "#". So any view can be bookmarked or sent to a colleague.

import { queryString } from "./api.js";

/** @import {Place, Query} from "./types.js" */

/** @returns {Place} */
export function here() {
  const [path = "", ...query] = location.hash.slice(2).split("?");
  return { path: path.split("/").map(decode), query: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

/** @param {string} part */
function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // typed by hand, with a bare "%"
  }
}

/** @param {string[]} path @param {Query} [query] */
export const href = (path, query = {}) => `#/${path.map(encodeURIComponent).join("/")}${queryString(query)}`;

/** The same page with some of its query changed. @param {Place} place @param {Query} changes */
export const varied = (place, changes) => href(place.path, { ...place.query, ...changes });

/** Reads a whole number of the query. @param {string | undefined} text @param {number} least */
export const wholeNumber = (text, least) => Math.max(least, Number.parseInt(text ?? "", 10) || 0);

/** @typedef {ReturnType<typeof topicAt>} Topic */

/** @param {string[]} parts The domain, the tenant, the namespace and the topic's own name. */
export function topicAt([domain = "", tenant = "", namespace = "", local = ""]) {
  const parts = [domain, tenant, namespace, local];
  const escaped = parts.map(encodeURIComponent).join("/");
  return {
    domain,
    tenant,
    local,
    namespace: `${tenant}/${namespace}`,
    name: `${domain}://${tenant}/${namespace}/${local}`,
    /** The topic that this is a partition of, or else itself. */
    whole: `${domain}://${tenant}/${namespace}/${local.replace(/-partition-\d+$/, "")}`,
    pulsarRoute: `admin/v2/${escaped}`,
    ownRoute: `geminga/v1/topics/${escaped}`,
    /** @param {string} [view] @param {Query} [query] */
    href: (view, query) => href(["topics", ...parts, ...(view ? [view] : [])], query),
  };
}

/** Takes a full name. In one of four parts, the two in the middle are the namespace. @param {string} name */
export function topicNamed(name) {
  const [domain = "", , tenant = "", ...rest] = name.split("/");
  return topicAt([domain.slice(0, -1), tenant, rest.slice(0, -1).join("/"), rest.at(-1) ?? ""]);
}
