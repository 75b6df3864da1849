package schema

import (
	"crypto/sha256"
	"fmt"
	"reflect"
	"testing"

	"pgregory.net/rapid"
)

func (h history) merged(other history) history {
	for _, theirs := range other {
		if v, changed := h.mergeRemote(theirs.versionState); changed {
			h = h.with(v)
		}
	}
	return h
}

func (h history) mentions() (all []versionState) {
	for _, v := range h {
		all = append(all, v.versionState)
	}
	return all
}

func digestOf(n int) []byte { return new(sha256.Sum256([]byte{byte(n)}))[:] }

// Regions add, delete and exchange in any order, with clocks that disagree.
func TestRegionsAgreeOnVersionsAndTheirOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var regions [3]history
		region := rapid.IntRange(0, len(regions)-1)
		numbers := map[string]string{}
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				at, digest := region.Draw(t, "region"), digestOf(rapid.IntRange(0, 4).Draw(t, "schema"))
				if _, has := regions[at].live().find(digest); has {
					return
				}
				v := regions[at].next(digest, rapid.Int64Range(0, 9).Draw(t, "clock"), fmt.Sprint(at), rapid.Bool().Draw(t, "numbered"))
				regions[at] = regions[at].with(v)
				if live := regions[at].live(); !reflect.DeepEqual(live[len(live)-1], v) {
					t.Fatal("what was added is not the latest")
				}
				for _, n := range v.Numbers {
					if key := fmt.Sprint(at, n); numbers[key] == "" {
						numbers[key] = string(digest)
					} else if numbers[key] != string(digest) {
						t.Fatalf("number %d has meant two schemas", n)
					}
				}
			},
			"delete": func(t *rapid.T) {
				at := region.Draw(t, "region")
				regions[at] = regions[at].deleted()
				if len(regions[at].live()) > 0 {
					t.Fatal("a version is left")
				}
			},
			"exchange": func(t *rapid.T) {
				to := region.Draw(t, "to")
				regions[to] = regions[to].merged(regions[region.Draw(t, "from")])
			},
		})
		a, b := regions[0].merged(regions[1]).merged(regions[2]), regions[2].merged(regions[1].merged(regions[0]))
		if !reflect.DeepEqual(a.mentions(), b.mentions()) {
			t.Fatalf("%v differs from %v", a.mentions(), b.mentions())
		}
	})
}

func TestADeleteSparesWhatItsRegionHadNotSeen(t *testing.T) {
	var shared history
	shared = shared.with(shared.next(digestOf(1), 1, "a", false))
	ahead := shared.with(shared.next(digestOf(2), 2, "b", false))
	if live := ahead.merged(shared.deleted()).live(); len(live) != 1 || live[0].Region != "b" {
		t.Errorf("got %v", live)
	}
}
