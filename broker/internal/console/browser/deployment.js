// Real processes of the binary that $GEMINGA names.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

const binary = process.env.GEMINGA ?? assert.fail("set GEMINGA to the path of a geminga binary");
export const patience = 30_000;

/** A folder for this test file, which `stopAll` removes. */
export const dir = mkdtempSync(join(tmpdir(), "geminga-console-"));

/** @type {import("node:child_process").ChildProcess[]} */
const running = [];

/** Starts a command that goes on until `stopAll`. @param {...string} args */
export function start(...args) {
  const child = spawn(binary, args, {
    cwd: dir,
    stdio: ["ignore", "ignore", "inherit"],
    env: { ...process.env, GEMINGA_LOG_LEVEL: "error" },
  });
  running.unshift(child);
}

export async function stopAll() {
  for (const child of running) {
    if (child.kill()) await once(child, "exit");
  }
  rmSync(dir, { recursive: true });
}

/** Runs a command to its end, and returns its output. @param {string[]} args @param {string | Buffer} [input] */
export async function geminga(args, input) {
  const run = promisify(execFile)(binary, args, { cwd: dir, timeout: patience });
  run.child.stdin?.end(input);
  return (await run).stdout.trim();
}

/** Repeats a check until it throws no more. @template T @param {() => Promise<T>} check @returns {Promise<T>} */
export async function eventually(check) {
  for (const deadline = Date.now() + patience; ; await sleep(100)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}

/** Returns a caller of one node's admin API, for requests such as "PUT /admin/v2/tenants/acme". @param {string} url @param {string} [token] */
export function adminOf(url, token) {
  /** @param {string} request @param {unknown} [body] */
  return async (request, body) => {
    const [method, path] = request.split(" ");
    const response = await fetch(url + path, {
      method,
      body: JSON.stringify(body),
      headers: token ? { authorization: `Bearer ${token}` } : {},
    });
    const answer = await response.text();
    assert.ok(response.ok, `${request}: ${response.status} ${answer}`);
    return answer;
  };
}
