package admin

import "slices"

// Routes returns every route as "METHOD pattern".
func Routes() (all []string) {
	for _, r := range slices.Concat(nodeLocalRoutes, routes) {
		all = append(all, r.method+" "+r.pattern)
	}
	return all
}
