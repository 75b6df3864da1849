package admin_test

import (
	"net/http"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/version"
)

// A region of version 1 would store the schema, and then refuse every client whose own it has to compare with it.
func TestASchemaThatAPeerCannotReadWaitsForItsUpgrade(t *testing.T) {
	t.Parallel()
	const upload, commented = "POST /admin/v2/schemas/acme/shop/orders/schema", `{"type": "AVRO", "schema": "/* a name */ \"string\""}`
	p := startPair(t)
	p.replicate()
	p.b.mesh.unfinalized.Store(true)
	regiontest.Eventually(t, "the link has version 1", func() bool { return p.a.links.Version("b") == version.V1 })
	p.a.expect(upload, commented, http.StatusUnprocessableEntity, "region b")
	p.b.mesh.unfinalized.Store(false)
	regiontest.Eventually(t, "the link has version 2", func() bool { return p.a.links.Version("b") == version.V2 })
	p.a.do(upload, commented)
}
