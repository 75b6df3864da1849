// Figures as text. One that is not known is "?", never 0.

/** @typedef {number | null | undefined} Figure */

/** @param {(n: number) => string} format @returns {(n: Figure) => string} */
const ifKnown = (format) => (n) => (n === null || n === undefined ? "?" : format(n));

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = ifKnown(whole.format);
export const short = ifKnown(brief.format);

export const rate = ifKnown((n) => {
  if (n > 0 && n < 0.1) return "<0.1";
  return n > 0 && n < 10 ? n.toFixed(1) : whole.format(n);
});

export const bytes = ifKnown((n) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1)) / 10), 5);
  return power === 0 ? `${Math.round(n)} B` : `${(n / 1024 ** power).toFixed(1)} ${" KMGTP"[power]}iB`;
});

/** @param {number} n */
export const byteRate = (n) => `${bytes(n)}/s`;

/** The two largest units of a time in milliseconds. */
export const duration = ifKnown((millis) => {
  if (millis > 0 && millis < 1000) return `${millis < 100 ? Number(millis.toFixed(1)) : Math.round(millis)} ms`;
  const s = Math.floor(millis / 1000);
  const amounts = [Math.floor(s / 86_400), Math.floor(s / 3600) % 24, Math.floor(s / 60) % 60, s % 60];
  const parts = ["d", "h", "min", "s"].map((unit, i) => (amounts[i] ? `${amounts[i]} ${unit}` : ""));
  const first = parts.findIndex(Boolean);
  return first < 0
    ? "0 s"
    : parts
        .slice(first, first + 2)
        .join(" ")
        .trim();
});

/** Times are in UTC, as in the logs. @param {number} millis */
export const clock = (millis) => `${new Date(millis).toISOString().slice(11, 19)} UTC`;

/** @param {string} time */
export const moment = (time) => `${time.slice(0, 19).replace("T", " ")} UTC`;

/** @param {number} millis Zero for a thing that has not happened since the topic was loaded. */
export const ago = (millis) => (millis > 0 ? `${duration(Math.max(0, Math.floor((Date.now() - millis) / 1000)) * 1000)} ago` : "–");

/** @param {number} n @param {string} one @param {string} [many] */
export const counted = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;

/** Makes a sentence of a server's reason. @param {unknown} error */
export function sentence(error) {
  const reason = error instanceof Error ? error.message : String(error);
  return `${reason.charAt(0).toUpperCase()}${reason.slice(1)}.`;
}
