import { count, counted } from "../format.js";
import { card, link, note, pageOf, pager, partialNotice, searched, table, tag, toned } from "../parts.js";
import { href } from "../place.js";
import { loadColumns, sortBy } from "./topics.js";

/** @import {Caller, NamespaceLoad, Page, Place} from "../types.js" */

/** @param {string} tenant */
const tenantLink = (tenant) => link(href(["topics"], { tenant }), tenant);

/** @param {NamespaceLoad} n */
const tenantOf = (n) => n.namespace.slice(0, n.namespace.indexOf("/"));

/** @param {NamespaceLoad} n */
const namespaceLink = (n) => [
  link(href(["topics"], { namespace: n.namespace }), n.namespace.slice(tenantOf(n).length + 1)),
  !n.servedHere && note("not served in this region"),
];

/** @param {Place} place @param {Caller} caller @returns {Page} */
export const namespacesPage = (place, caller) => ({
  title: "Tenants and namespaces",
  search: "tenants and namespaces",
  async load(get) {
    /** @type {{namespaces: NamespaceLoad[], partial: boolean}} */
    const { namespaces, partial } = await get("geminga/v1/namespaces");
    const order = /** @type {keyof NamespaceLoad} */ (place.query.sort);
    const found = searched(place, namespaces, (n) => [n.namespace]).sort((a, b) => Number(b[order]) - Number(a[order]) || 0);
    const used = new Set(namespaces.map(tenantOf));
    const unused = searched(place, caller.tenants, (tenant) => [tenant]).filter((tenant) => !used.has(tenant));
    return [
      partialNotice(partial),
      card(
        counted(found.length, "namespace"),
        pager(place, found.length),
        table(pageOf(place, found), place.query.search ? "No namespace has that in its name." : "There is no namespace that you may see.", [
          { name: "Tenant", sort: sortBy(place, "name"), cell: (n) => tenantLink(tenantOf(n)) },
          { name: "Namespace", cell: namespaceLink },
          { name: "Topics", kind: "number", sort: sortBy(place, "topics"), cell: (n) => count(n.topics) },
          ...loadColumns(place, (/** @type {NamespaceLoad} */ n) => n.namespace),
          {
            name: "Replicated between",
            kind: "text",
            cell: (n) => (n.replication?.[1] ? n.replication.flatMap((region) => [tag(region), " "]) : toned("quiet", "–")),
          },
        ]),
      ),
      unused.length > 0 &&
        toned(
          "quiet",
          "Tenants with no namespace: ",
          unused.map((tenant) => tag(tenant)),
        ),
    ];
  },
});
