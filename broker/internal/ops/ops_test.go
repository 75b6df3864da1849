package ops

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
)

func TestACallFillsInItsRoute(t *testing.T) {
	name := names.Topic{Namespace: names.Namespace{Tenant: "acme", Name: "shop"}, Local: "{topic} 1"}
	got := call(PeekRoute, "a/%41{count}", 3).withQuery("idOnly=%t", true).on(name)
	const want = "GET /admin/v2/non-persistent/acme/shop/%7Btopic%7D%201/subscription/a%252F%252541%257Bcount%257D/position/3?idOnly=true"
	if got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestWorkThatWasDoneOnSomePartitionsCanBeRepeated(t *testing.T) {
	for _, c := range []struct {
		partitions, done int
		want             errcode.Code
	}{{0, 1, errcode.Exists}, {1, 1, errcode.Exists}, {3, 2, errcode.None}, {3, 3, errcode.Exists}} {
		err := Topic{Name: names.Topic{Local: "t"}, Partitions: c.partitions}.onPartitions(errcode.Exists, func(name names.Topic) error {
			if _, index := name.Partition(); index < c.done {
				return errcode.Exists.Errorf("it is there")
			}
			return nil
		})
		if errcode.Of(err) != c.want {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
