// Elements are built here alone. A string only ever becomes a text node or an attribute's value.

/** @import {Child} from "./types.js" */
/** @typedef {Record<string, string | number | false | undefined>} Attributes */

/** @param {Element} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  for (const child of children.flat(2)) {
    if (child) element.append(child);
  }
  return element;
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => Element} */
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {typeof h} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const inputById = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * Gives an element new children by changing only what differs, so that a refresh keeps the focus, the selection and
 * the scroll position. What is shown this way may have links, but no listeners.
 * @param {Element} parent @param {Child} children
 */
export function show(parent, children) {
  const focused = document.activeElement;
  const key = focused && parent.contains(focused) && focused.getAttribute("data-key");
  patchChildren(parent, h("div", {}, children));
  // Rows change places as their figures do. The focus stays with the thing, not with the place.
  if (key && document.activeElement?.getAttribute("data-key") !== key) {
    const moved = [...parent.querySelectorAll("a")].find((link) => link.dataset.key === key);
    moved?.focus({ preventScroll: true });
  }
}

/** @param {Node} shown @param {Node} wanted */
function patchChildren(shown, wanted) {
  const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
  for (const extra of before.slice(after.length)) extra.remove();
  after.forEach((node, i) => {
    const old = before[i];
    if (!old) shown.appendChild(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Element && node instanceof Element) patchElement(old, node);
    else if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
  });
}

/** @param {Element} shown @param {Element} wanted */
function patchElement(shown, wanted) {
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  patchChildren(shown, wanted);
}
