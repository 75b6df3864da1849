// Headless Chromium, and what must hold on every page that a test opens.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";
import { eventually, patience } from "./deployment.js";

/** @import {Browser, Locator, Page} from "playwright-core" */

export function launch() {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const onPath = ["chromium", "chromium-browser", "google-chrome"].flatMap((name) => folders.map((folder) => join(folder, name)));
  return chromium.launch({
    executablePath: process.env.CHROMIUM ?? onPath.find(existsSync) ?? assert.fail("install chromium, or set CHROMIUM to its path"),
    args: [
      ...["gpu", "quic", "background-networking", "component-update", "sync"].map((feature) => `--disable-${feature}`),
      "--no-first-run",
      "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ],
  });
}

/**
 * Opens a page. The test fails if it asks anything of another origin, sends anything but GET, breaks its
 * Content-Security-Policy, throws or opens a dialog.
 * @param {import("node:test").TestContext} t @param {Browser} browser @param {string} url
 */
export async function visit(t, browser, url) {
  const page = await browser.newPage({ viewport: { width: 1280, height: 860 } });
  page.setDefaultTimeout(patience);
  /** @type {string[]} */
  const faults = [];
  page.on("request", (r) => {
    if (new URL(r.url()).origin !== new URL(url).origin || r.method() !== "GET") faults.push(`${r.method()} ${r.url()}`);
  });
  page.on("console", (m) => {
    if (/Content.Security.Policy|Trusted/i.test(m.text())) faults.push(m.text());
  });
  page.on("pageerror", (error) => faults.push(String(error.stack)));
  page.on("dialog", (dialog) => faults.push(`a dialog: ${dialog.message()}`));
  t.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(url);
  return page;
}

/** Waits until something has all the texts. Runs of white space count as one. @param {Locator} where @param {...(string | RegExp)} texts */
export const shows = (where, ...texts) =>
  eventually(async () => {
    const all = (await where.evaluateAll((found) => found.map((e) => (e instanceof HTMLElement ? e.innerText : e.textContent)))).join(" ");
    const shown = all.replace(/\s+/g, " ");
    for (const text of texts) assert.ok(typeof text === "string" ? shown.includes(text) : text.test(shown), `${text} is not in: ${shown}`);
  });

/** @param {Page} page @param {string} name */
export const click = (page, name) => page.getByRole("link", { name, exact: true }).first().click();

/** Saves the page in both themes, if $CONSOLE_SCREENSHOTS names a folder. @param {Page} page @param {string} name */
export async function photograph(page, name) {
  const folder = process.env.CONSOLE_SCREENSHOTS;
  if (!folder) return;
  for (const colorScheme of /** @type {const} */ (["dark", "light"])) {
    await page.emulateMedia({ colorScheme });
    await page.screenshot({ path: join(folder, `${name}-${colorScheme}.png`), caret: "initial" });
  }
}
