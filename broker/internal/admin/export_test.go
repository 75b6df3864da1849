package admin

import (
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/ops"
)

func allRoutes() []route {
	return slices.Concat(new(localHandlers).routes(), brokerRoutes(Options{}, ops.Operations{}, nil, nil))
}

func (r route) String() string { return r.method + " /" + strings.Join(r.pattern, "/") }

// Routes returns every route as "METHOD pattern".
func Routes() (all []string) {
	for _, r := range allRoutes() {
		all = append(all, r.String())
	}
	return all
}
