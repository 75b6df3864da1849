// Finds out who is looking, and shows the page that the address names.

import { failedWith } from "./api.js";
import { byId, inputById, show } from "./dom.js";
import { sentence } from "./format.js";
import { follow } from "./live.js";
import { conflictsPage } from "./pages/conflicts.js";
import { ledgerPage, ledgersPage } from "./pages/ledgers.js";
import { namespacesPage } from "./pages/namespaces.js";
import { nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { topicPage } from "./pages/topic.js";
import { topicsPage } from "./pages/topics.js";
import { empty, link } from "./parts.js";
import { here, href, varied } from "./place.js";
import { askToSignIn, showCaller, whoAmI } from "./session.js";
import { offerThemes } from "./theme.js";

/** @import {Caller, Page, Place} from "./types.js" */

/**
 * What is offered only spares a role the links that would be refused. The server decides what it may see.
 * @type {{name: string, page: (place: Place, caller: Caller) => Page, offered: (caller: Caller) => boolean}[]}
 */
const sections = [
  { name: "Overview", page: overviewPage, offered: (c) => c.superuser },
  { name: "Nodes", page: nodesPage, offered: (c) => c.superuser },
  { name: "Topics", page: (place, c) => (place.path[1] ? topicPage(place, c) : topicsPage(place)), offered: () => true },
  { name: "Namespaces", page: namespacesPage, offered: () => true },
  {
    name: "Ledgers",
    page: (place) => (place.path[1] ? ledgerPage(place.path[1]) : ledgersPage(place)),
    offered: (c) => c.superuser || c.tenants.length > 0,
  },
  { name: "Conflicts", page: conflictsPage, offered: (c) => c.superuser },
];

/** @type {Page} */
const nowhere = { title: "No such page", still: true, load: async () => empty("Choose a section above.") };

const search = inputById("search");
/** @type {string | undefined} */
let shownPath;

/** @param {Caller} caller */
function navigate(caller) {
  if (!byId("sign-in").hidden) return;
  const place = here();
  const offered = sections.filter((s) => s.offered(caller));
  const section = place.path[0] ? sections.find((s) => s.name.toLowerCase() === place.path[0]) : offered[0];
  const page = section?.page(place, caller) ?? nowhere;

  document.title = `${page.title} · ${caller.region} · Geminga`;
  show(
    byId("sections"),
    offered.map((s) => link(href([s.name.toLowerCase()]), s.name, s === section)),
  );
  show(byId("title"), page.title);
  show(byId("trail"), page.trail);
  show(byId("tabs"), page.tabs);
  search.hidden = !page.search;
  search.placeholder = `Search ${page.search}  ( / )`;
  if (search.value !== (place.query.search ?? "")) search.value = place.query.search ?? "";
  byId("page").hidden = false;

  const path = href(place.path);
  follow(page, path === shownPath);
  // The link that led here has gone with its page, and the keyboard must go on from somewhere.
  if (shownPath && path !== shownPath && !document.activeElement?.closest("#tabs")) byId("title").focus();
  shownPath = path;
}

/** @param {Caller} caller */
function listen(caller) {
  let typing = 0;
  addEventListener("hashchange", () => {
    clearTimeout(typing);
    navigate(caller);
  });
  search.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      history.replaceState(null, "", varied(here(), { search: search.value, offset: undefined }));
      navigate(caller);
    }, 200);
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    if (search.hidden) {
      history.pushState(null, "", href(["topics"]));
      navigate(caller);
    }
    search.focus();
    search.select();
  });
  byId("skip").addEventListener("click", () => byId("title").focus());
}

async function start() {
  try {
    const caller = await whoAmI();
    showCaller(caller);
    listen(caller);
    navigate(caller);
  } catch (error) {
    byId("trouble").hidden = failedWith(error, 401);
    if (failedWith(error, 401)) return askToSignIn(error);
    show(byId("trouble"), `${sentence(error)} Trying again.`);
    setTimeout(start, 2000);
  }
}

offerThemes();
start();
