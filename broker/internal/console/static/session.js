// Signing in and out. Either loads the page anew, so that nothing of one role's is left for the next to see.

import { failedWith, hasCredentials, keepCredentials, request } from "./api.js";
import { byId, inputById, show } from "./dom.js";
import { sentence } from "./format.js";

/** @import {Caller} from "./types.js" */

/** @returns {Promise<Caller>} */
export const whoAmI = () => request("geminga/v1/caller");

/** @param {unknown} [refusal] Why the credentials that were in use no longer do. */
export function askToSignIn(refusal) {
  show(byId("refusal"), hasCredentials() && refusal !== undefined && sentence(refusal));
  keepCredentials(null);
  for (const id of ["sections", "role"]) show(byId(id), null);
  for (const id of ["page", "account"]) byId(id).hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

/** @param {Caller} caller */
export function showCaller(caller) {
  const signedIn = hasCredentials();
  show(byId("region"), caller.region);
  show(byId("role"), caller.role);
  show(byId("account"), signedIn ? "Sign out" : "Sign in");
  byId("account").hidden = !signedIn && !caller.anonymous;
}

/** Returns the Authorization header for what was typed. */
function typed() {
  const token = inputById("token")
    .value.trim()
    .replace(/^Bearer /, "");
  const user = inputById("user").value;
  if (/[^!-~]/.test(token)) throw new Error("that is not a token: paste it whole, with nothing around it");
  if (token) return `Bearer ${token}`;
  if (!user) throw new Error("give a token, or a user and a password");
  return `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`${user}:${inputById("password").value}`)))}`;
}

byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  try {
    keepCredentials(typed());
    await whoAmI();
    location.reload();
  } catch (error) {
    keepCredentials(null);
    show(byId("refusal"), sentence(error));
    if (failedWith(error, 401)) inputById(inputById("token").value ? "token" : "password").select();
  }
});

byId("account").addEventListener("click", () => {
  if (!hasCredentials()) return askToSignIn();
  keepCredentials(null);
  location.reload();
});
