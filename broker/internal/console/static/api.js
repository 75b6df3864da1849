// Calls to the node that served the page. The console only reads.

/** @import {Query} from "./types.js" */

const credentialsKey = "geminga.authorization";
const patience = 20_000;

/** An answer other than success. Its status is 0 if there was none. */
export class Failure extends Error {
  /** @param {number} status @param {string} reason */
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

/** @param {unknown} error @param {...number} statuses */
export const failedWith = (error, ...statuses) => error instanceof Failure && statuses.includes(error.status);

export const hasCredentials = () => sessionStorage.getItem(credentialsKey) !== null;

/** @param {string | null} authorization The header's value, or null to forget it. */
export function keepCredentials(authorization) {
  if (authorization === null) sessionStorage.removeItem(credentialsKey);
  else sessionStorage.setItem(credentialsKey, authorization);
}

/** @param {Query} query */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  return given.length > 0 ? `?${new URLSearchParams(given.map(([key, value]) => [key, String(value)]))}` : "";
}

/**
 * @template T
 * @param {string} path From the node's root, with no slash in front.
 * @param {Query} [query]
 * @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
export async function request(path, query = {}, signal = new AbortController().signal) {
  const authorization = sessionStorage.getItem(credentialsKey);
  const timeout = AbortSignal.timeout(patience);
  let response;
  let text;
  try {
    response = await fetch(`../${path}${queryString(query)}`, {
      headers: authorization ? { authorization } : {},
      signal: AbortSignal.any([signal, timeout]),
      cache: "no-store",
      redirect: "manual",
    });
    text = await response.text();
  } catch {
    throw new Failure(0, timeout.aborted ? `the node did not answer in ${patience / 1000} s` : "the node cannot be reached");
  }
  if (response.type === "opaqueredirect") {
    throw new Failure(404, "another region serves this topic: open that region's console");
  }
  if (response.ok) return JSON.parse(text);
  const isOurs = response.headers.get("content-type") === "application/json";
  throw new Failure(response.status, isOurs ? JSON.parse(text).reason : `the answer was HTTP ${response.status}`);
}
