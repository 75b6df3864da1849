// The console of `geminga up`: three regions, with no authentication.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { click, launch, photograph, shows, visit } from "./browser.js";
import { adminOf, dir, eventually, geminga, start, stopAll } from "./deployment.js";

const orders = "/admin/v2/persistent/public/global/orders";

/** @type {import("playwright-core").Browser} */
let browser;
let west = "";
let south = "";

/** @param {...string} args */
const fault = (...args) => geminga(["fault", "--dir", "up", ...args]);

/** @param {string} topic @param {string | Buffer} lines @param {...string} flags */
const produce = (topic, lines, ...flags) => geminga(["produce", topic, "--url", west, ...flags], lines);

before(async () => {
  start("up", "--dir", "up", "--base-port", "0");
  browser = await launch();
  const { regions } = await eventually(async () => JSON.parse(await readFile(join(dir, "up/testbed.json"), "utf8")));
  [west, south] = [regions["us-west"][0].http, regions["ap-south"][0].http];
  await adminOf(west)(`PUT ${orders}`);
  await adminOf(west)(`PUT ${orders}/subscription/billing`);
  await produce("public/global/orders", "one\n");
});

after(async () => {
  await browser?.close();
  await stopAll();
});

test("markup in names, properties and payloads stays text", async (t) => {
  const markup = `<img src=x onerror=alert(1)> "'&amp;+%41#?é`;
  const payload = `</pre><script>alert(1)</script><a href="//127.0.0.1:1">`;
  const topic = `public/default/${markup}`;
  const route = `/admin/v2/persistent/public/default/${encodeURIComponent(markup)}`;
  await adminOf(west)(`PUT ${route}`);
  await adminOf(west)(`PUT ${route}/subscription/${encodeURIComponent(encodeURIComponent(`s${markup}`))}`);
  await adminOf(west)(`PUT ${route}/properties`, { [`k${markup}`]: `v${markup}` });
  await produce(topic, `${payload}\n`, "--key", `key${markup}`, "--property", `<b>=value${markup}`);
  await produce(topic, Buffer.from([0x3c, 0x00, 0xff, 0x0a]));

  const page = await visit(t, browser, `${west}/console/#/topics?search=onerror`);
  const main = page.locator("main");
  /** @param {string} link @param {...(string | RegExp)} texts */
  const follow = async (link, ...texts) => {
    await click(page, link);
    await shows(main, ...texts);
    assert.equal(await main.locator("img, script, [onerror], a:not([href^='#/'])").count(), 0);
  };
  await follow(topic, `s${markup} no consumer`);
  assert.equal(await page.locator("#title").innerText(), markup);
  await follow(`s${markup}`, payload, `key${markup}`, `<b> = value${markup}`);
  await photograph(page, "peek");
  await follow("Newer", "3 B, not UTF-8", "3c 00 ff <..");
  await follow("Newer", "There is no message here");
  await follow("Policies", `property/k${markup} v${markup} topic, local`);
  await follow("History", `property/k${markup} v${markup}`);
  await follow("Ledgers", topic, "1 whole");
  await main.locator("tbody a").first().click();
  await shows(main, "Holds 2 entries", "us-west-1 whole 2");
  await photograph(page, "ledger");
});

test("the keyboard reaches everything, and keeps its place", async (t) => {
  await Promise.all(Array.from({ length: 51 }, (_, i) => adminOf(west)(`PUT /admin/v2/persistent/public/default/many-${100 + i}`)));
  const page = await visit(t, browser, west);
  const [main, focused] = [page.locator("main"), page.locator(":focus")];
  /** @param {string} text */
  const tabTo = async (text, key = "Tab") => {
    for (let presses = 0; presses < 40; presses++) {
      await page.keyboard.press(key);
      const now = await page.evaluate(() => {
        const element = document.activeElement ?? document.body;
        return { text: element.textContent ?? "", outline: getComputedStyle(element).outlineStyle };
      });
      assert.equal(now.outline, "solid", `the focus cannot be seen on "${now.text.slice(0, 40)}"`);
      if (now.text.startsWith(text)) return;
    }
    assert.fail(`${key} does not reach ${text}`);
  };
  await shows(main, "Largest backlogs");
  await page.keyboard.type("/many-");
  await shows(main, "1–50 of 51");
  await tabTo("Next");
  await page.keyboard.press("Enter");
  await shows(main, "51–51 of 51", "many-150");
  await shows(focused, "Next");

  await page.keyboard.type("/BILLING");
  await shows(main, "1 topic", "subscription billing");
  await tabTo("public/global/orders");
  await produce("public/global/orders", "two\n");
  await shows(page.locator("tbody td:nth-child(4)"), "2");
  await page.keyboard.press("Enter");
  await shows(main, "billing no consumer");
  await tabTo("Peek");
  await page.keyboard.press("Enter");
  await shows(page.locator("pre"), "two");
  await tabTo("Older");
  await page.keyboard.press("Enter");
  await shows(page.locator("pre"), "one");

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await tabTo("Theme", "Shift+Tab");
  await page.keyboard.type("  ");
  await page.reload();
  await shows(page.locator("#theme"), "dark");
  assert.notEqual(await background(), light);
});

test("a cut shows as status has it, and so does what it leaves behind", async (t) => {
  const page = await visit(t, browser, `${west}/console/`);
  const [main, map] = [page.locator("main"), page.locator(".map")];
  await shows(main, "All is well", /ap-south up [\d.]+ ms/);
  await photograph(page, "overview");

  await fault("cut", "us-west", "ap-south");
  await shows(map, "down", "others reach it");
  await fault("cut", "us-west", "eu-central");
  await adminOf(south)(`POST ${orders}/maxProducers?isGlobal=true`, 7);
  await adminOf(west)(`POST ${orders}/maxProducers?isGlobal=true`, 8);
  await adminOf(west)(`POST ${orders}/messageTTL?messageTTL=7200`);
  await adminOf(west)("POST /admin/v2/namespaces/public/global/messageTTL", 86_400);
  await produce("public/global/orders", "a\nb\nc\n");
  await shows(main, "2 problems", "ap-south down ?", "eu-central down ?");
  await shows(map, "out of reach", /[3-9] at risk/);
  await photograph(page, "cut");
  const { code, stdout } = await geminga(["status", "--json", "--url", west]).catch((failure) => failure);
  assert.equal(code, 1);
  /** Why a link is down changes with each attempt to dial. @param {string[]} problems */
  const withoutCauses = (problems) => problems.map((problem) => problem.split(":")[0]);
  assert.deepEqual(withoutCauses(await page.locator(".notice li").allInnerTexts()), withoutCauses(JSON.parse(stdout).problems));

  await fault("heal");
  await shows(main, "All is well", "At risk 0");
  await click(page, "Conflicts");
  await shows(main, /maxProducersPerTopic overridden 7 ap-south.* 8 us-west/);
  // The conflict may arrive before the event that lost, and this page is read only once.
  await eventually(async () =>
    assert.match(await adminOf(west)(`GET ${orders.replace("admin/v2", "geminga/v1/topics")}/history`), /ap-south/),
  );
  await click(page, "public/global/orders");
  await shows(main, "ap-south not authenticated topic, global maxProducersPerTopic 7", "overridden");
  await photograph(page, "history");
  await click(page, "Policies");
  await shows(main, "maxProducersPerTopic 8 topic, global", "messageTTL 2 h topic, local namespace 1 d default none");
  await photograph(page, "policies");
});

test("figures that are no longer live say so", async (t) => {
  const page = await visit(t, browser, `${west}/console/#/nodes`);
  await shows(page.locator("body"), "Live", "us-west-1 up");
  await fault("kill", "us-west");
  await shows(page.locator("body"), "Stale", "The node cannot be reached. What is shown is from", "us-west-1");
  await photograph(page, "stale");
  await fault("start", "us-west");
  await shows(page.locator("#freshness"), "Live");
  assert.equal(await page.locator("#trouble").isVisible(), false);
});

test("ten thousand topics can be paged and searched", async (t) => {
  let made = 0;
  const make = async () => {
    while (made < 10_000) await adminOf(south)(`PUT /admin/v2/persistent/public/default/crowd-${10_000 + made++}`);
  };
  await Promise.all(Array.from({ length: 32 }, make));
  const page = await visit(t, browser, `${south}/console/#/topics?search=crowd-`);
  const main = page.locator("main");
  await shows(main, "1–50 of 10,000", "crowd-10000");
  await main.getByText("Next").click();
  await shows(main, "51–100 of 10,000", "crowd-10050");
  await photograph(page, "crowd");
  await page.keyboard.type("/crowd-19999");
  await shows(main, "1 topic");
  await click(page, "public/default/crowd-19999");
  await shows(page.locator("#title"), "crowd-19999");
});
