// The picture of the regions: this one on the left, a line to each other, and arcs for the links between those.

import { svg } from "./dom.js";
import { count, counted, duration, rate } from "./format.js";

/** @import {FarLink, Region, Status} from "./types.js" */
/** @import {Tone} from "./parts.js" */

const [width, pitch, boxWidth, boxHeight] = [660, 136, 136, 66];
const [hereX, labelX, peerX] = [82, 322, 496];

/** @param {Region} region @returns {[Tone, string]} */
export function linkState(region) {
  if (region.retired) return ["quiet", "retired"];
  if (region.state !== "up") return ["bad", "down"];
  return region.waiting || region.missing ? ["warn", "waiting"] : ["good", "up"];
}

/** @param {number} x @param {number} y @param {string} tone @param {string} words */
const text = (x, y, tone, words) => svg("text", { x, y, class: tone }, words);

/** @param {number} x @param {number} y @param {string} tone @param {string} name @param {[string, string][]} lines */
function regionBox(x, y, tone, name, lines) {
  const height = boxHeight + 17 * (lines.length - 1);
  const top = y - height / 2;
  return svg(
    "g",
    { class: `region ${tone}` },
    svg("title", {}, name),
    svg("rect", { x: x - boxWidth / 2, y: top, width: boxWidth, height, rx: 10 }),
    text(x, top + 28, "name", name.length > 15 ? `${name.slice(0, 14)}…` : name),
    lines.map(([lineTone, words], i) => text(x, top + 48 + 17 * i, lineTone, words)),
  );
}

/** @param {Region} peer @param {number} fromY @param {number} y */
function nearLink(peer, fromY, y) {
  const [tone, word] = linkState(peer);
  const start = hereX + boxWidth / 2;
  // A rate looks back 10 to 20 s, so that of a link which has just gone down is not yet zero.
  const flowing = peer.state === "up";
  const unsent = peer.backlogMessages !== 0 && `${count(peer.backlogMessages)} unsent, oldest ${duration(peer.oldestAgeMillis)}`;
  return svg(
    "g",
    { class: tone },
    svg("path", { d: `M${start} ${fromY}C${start + 40} ${fromY} ${start + 20} ${y} ${start + 64} ${y}H${peerX - boxWidth / 2}` }),
    text(labelX, y - 9, "word", peer.state === "up" ? `${word} · ${duration(peer.roundTripMillis)}` : word),
    flowing && text(labelX, y + 19, "quiet", `${rate(peer.msgRateOut)}/s out · ${rate(peer.msgRateIn)}/s in`),
    !peer.retired && unsent && text(labelX, y + (flowing ? 36 : 19), tone === "good" ? "quiet" : tone, unsent),
  );
}

/** @param {FarLink[]} told What either end says of it. @param {number} fromY @param {number} toY @param {boolean} labelled */
function farLink(told, fromY, toY, labelled) {
  const down = told.some((l) => !l.up);
  const [tone, word] = told[0] ? (down ? ["bad", "down"] : ["good", duration(told[0].roundTripMillis)]) : ["quiet", "?"];
  const [x, y] = [peerX + boxWidth / 2, (fromY + toY) / 2];
  const bulge = 90 - 40 / ((toY - fromY) / pitch);
  return svg(
    "g",
    { class: `far ${tone}` },
    svg("path", { d: `M${x} ${fromY + 10}C${x + bulge} ${fromY + 10} ${x + bulge} ${toY - 10} ${x} ${toY - 10}` }),
    (labelled || down) && [
      svg("rect", { x: x + 0.75 * bulge - 26, y: y - 10, width: 52, height: 20 }),
      text(x + 0.75 * bulge, y + 4, "", word),
    ],
  );
}

/** Says whether a region that this one cannot reach is there at all. @param {Region} peer @param {FarLink[]} far @returns {[Tone, string]} */
function presence(peer, far) {
  if (peer.retired) return ["quiet", "retired"];
  if (peer.state === "up") return ["quiet", `${counted(peer.topics, "topic")} shared`];
  return far.some((l) => l.to === peer.name && l.up) ? ["warn", "others reach it"] : ["bad", "out of reach"];
}

/** @param {Status} status @param {Region} here @param {Region[]} peers */
export function regionMap(status, here, peers) {
  const height = Math.max(peers.length, 2) * pitch;
  /** @param {number} i */
  const yOf = (i) => height / 2 + (i - (peers.length - 1) / 2) * pitch;
  const arcs = peers.flatMap((a, i) =>
    peers.map((b, j) => {
      const told = status.farLinks.filter((l) => [l.from, l.to].every((end) => end === a.name || end === b.name));
      return i < j && !a.retired && !b.retired && farLink(told, yOf(i), yOf(j), peers.length <= 3);
    }),
  );
  const alive = status.nodes.filter((n) => n.alive).length;
  const exposed = peers.some((p) => !p.retired && p.state === "up") ? "quiet" : "bad";
  const summary = peers.map((p) => `the link to ${p.name} is ${linkState(p)[1]}`).join(", ");
  return svg(
    "svg",
    { class: "map", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `From ${here.name}, ${summary}` },
    arcs,
    peers.map((peer, i) => nearLink(peer, height / 2, yOf(i))),
    peers.map((peer, i) => regionBox(peerX, yOf(i), presence(peer, status.farLinks)[0], peer.name, [presence(peer, status.farLinks)])),
    regionBox(hereX, height / 2, "here", here.name, [
      [alive < status.nodes.length ? "bad" : "quiet", `${alive} of ${counted(status.nodes.length, "node")} up`],
      [exposed, `${count(here.onlyHere?.backlogMessages)} at risk`],
    ]),
  );
}
