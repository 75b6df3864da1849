package admin

import (
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/policy"
)

// allRoutes has a route for each method.
func allRoutes() (all []route) {
	s := new(services)
	s.Catalog = new(policy.Catalog)
	for _, r := range slices.Concat(new(localHandlers).routes(), brokerRoutes(s)) {
		for r.methods = range slices.Chunk(r.methods, 1) {
			all = append(all, r)
		}
	}
	return all
}

func (r route) String() string { return r.methods[0] + " /" + strings.Join(r.pattern, "/") }

// Routes returns every route as "METHOD pattern".
func Routes() (all []string) {
	for _, r := range allRoutes() {
		all = append(all, r.String())
	}
	return all
}
