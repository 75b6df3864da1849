// The console with authentication on, served by a node that is only a bookie.

import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFile } from "node:fs/promises";
import { createServer } from "node:net";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { click, launch, photograph, shows, visit } from "./browser.js";
import { adminOf, dir, eventually, geminga, start, stopAll } from "./deployment.js";

/** @import {Page} from "playwright-core" */

const passwords = "reader:$apr1$console$A0/8V3yHQFPPCA7ckVAZ2.\n"; // pässword
const orders = "#/topics/persistent/acme/shop/orders";

/** @type {import("playwright-core").Browser} */
let browser;
let url = "";

/** @param {string} role */
const tokenOf = (role) => geminga(["tokens", "create", "--secret-key", "secret", "--subject", role]);

/** @param {number} length */
async function freePorts(length) {
  const servers = Array.from({ length }, () => createServer().listen(0, "127.0.0.1"));
  await Promise.all(servers.map((server) => once(server, "listening")));
  const ports = servers.map((server) => /** @type {import("node:net").AddressInfo} */ (server.address()).port);
  await Promise.all(servers.map((server) => once(server.close(), "close")));
  return ports;
}

before(async () => {
  browser = await launch();
  await geminga(["tokens", "create-secret-key", "--output", "secret"]);
  await writeFile(join(dir, "passwords"), passwords);
  const [pulsar, http, node, geo, bookieHTTP, bookieNode] = await freePorts(6);
  const nodes = [
    { name: "broker", host: "127.0.0.1", roles: ["broker", "metadata"], pulsar, http, node, geo },
    { name: "bookie", host: "127.0.0.1", roles: ["bookie"], http: bookieHTTP, node: bookieNode },
  ];
  const auth = { tokens: { secretFile: "secret" }, passwordFile: "passwords", superusers: ["root"] };
  await writeFile(join(dir, "region.yaml"), JSON.stringify({ region: "east", nodes, auth }));
  for (const { name } of nodes) start("serve", "--config", "region.yaml", "--node", name, "--dir", name);
  url = `http://127.0.0.1:${bookieHTTP}`;

  const token = await tokenOf("root");
  const root = adminOf(url, token);
  await eventually(async () => assert.ok(JSON.parse(await root("GET /geminga/v1/status")).healthy));
  for (const tenant of ["acme", "rival"]) {
    await root(`PUT /admin/v2/tenants/${tenant}`, { allowedClusters: ["east"], adminRoles: [`${tenant}-admin`] });
    await root(`PUT /admin/v2/namespaces/${tenant}/shop`);
    await geminga(["produce", `${tenant}/shop/orders`, "--url", url, "--token", token], `for ${tenant} only\n`);
  }
  await root("POST /admin/v2/namespaces/acme/shop/permissions/writer", ["produce"]);
  await root("POST /admin/v2/namespaces/acme/shop/permissions/reader", ["consume"]);
});

after(async () => {
  await browser?.close();
  await stopAll();
});

/** @param {Page} page @param {string} token */
async function signIn(page, token) {
  await page.locator("#token:focus").fill(token);
  await page.keyboard.press("Enter");
}

test("a caller with no token, or a bad one, gets only the form", async (t) => {
  const page = await visit(t, browser, `${url}/console`);
  await signIn(page, "not.a.token");
  await shows(page.locator("#refusal"), /token/i);
  await photograph(page, "sign-in");
  assert.doesNotMatch(await page.content(), /acme|east/);

  await signIn(page, await tokenOf("root"));
  await shows(page.locator("body"), "root Sign out", "All is well", "bookie up");
  await photograph(page, "one-region");
  await page.getByRole("button", { name: "Sign out" }).click();
  await page.locator("#sign-in").waitFor();
  assert.doesNotMatch(await page.content(), /acme|east/);
  assert.equal(await page.evaluate(() => sessionStorage.length + localStorage.length), 0);
});

test("a tenant's admin sees that tenant alone", async (t) => {
  const page = await visit(t, browser, `${url}/console/`);
  const main = page.locator("main");
  await signIn(page, await tokenOf("acme-admin"));
  await shows(main, "1 topic", "acme/shop/orders");
  assert.deepEqual(await page.locator("#sections a").allInnerTexts(), ["Topics", "Namespaces", "Ledgers"]);
  for (const [section, text] of Object.entries({ Namespaces: "1 namespace", Ledgers: "1 ledger" })) {
    await click(page, section);
    await shows(main, text, "acme");
    assert.doesNotMatch(await page.content(), /rival/);
  }
  for (const place of ["#/overview", "#/topics/persistent/rival/shop/orders/peek"]) {
    await page.goto(`${url}/console/${place}`);
    await shows(main, `Role "acme-admin" may not do this`);
  }
});

test("only a role that may consume can peek", async (t) => {
  const page = await visit(t, browser, `${url}/console/${orders}`);
  const main = page.locator("main");
  await signIn(page, await tokenOf("writer"));
  await shows(main, "0 subscriptions");
  await click(page, "Peek");
  await shows(main, "it needs the permission to consume");

  await page.getByRole("button", { name: "Sign out" }).click();
  await page.locator("#token:focus").waitFor();
  await page.getByLabel("User").fill("reader");
  await page.getByLabel("Password").fill("pässword");
  await page.keyboard.press("Enter");
  await shows(main, "for acme only");
});

test("credentials that stop counting take the figures with them", async (t) => {
  const page = await visit(t, browser, `${url}/console/`);
  await page.getByLabel("User").fill("reader");
  await page.getByLabel("Password").fill("pässword");
  await page.keyboard.press("Enter");
  await shows(page.locator("main"), "acme/shop/orders");
  await writeFile(join(dir, "passwords"), passwords.replace("reader", "other"));
  await shows(page.locator("#refusal"), /password/i);
  assert.doesNotMatch(await page.content(), /acme/);
});
