package admin_test

import (
	"net/http"
	"testing"
)

func TestAPlusInAPathIsASpaceInTopicsAndSubscriptions(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	const topic = "/admin/v2/persistent/acme/shop/a+b%2Bc"
	r.do("PUT "+topic+"/subscription/d%2Be%252Bf", "")
	r.do("POST "+topic+"/permissions/g+h", `["consume"]`)
	r.expect("GET "+shop+"/topics", "", http.StatusOK, `["persistent://acme/shop/a b+c"]`)
	r.expect("GET "+topic+"/subscriptions", "", http.StatusOK, `["d e+f"]`)
	r.expect("GET "+topic+"/permissions", "", http.StatusOK, `"g+h"`)
	r.say("acme/shop/a b+c", "through an HTTP lookup")
	r.expect("GET "+topic+"/stats", "", http.StatusOK, `"msgBacklog":1`)
}
