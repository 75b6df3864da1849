package admin

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
)

type bundlesData struct {
	Boundaries []string `json:"boundaries"`
	Count      int      `json:"numBundles"`
}

// count accepts boundaries only if they are the ones that their number would give.
func (b bundlesData) count() (int, error) {
	if len(b.Boundaries) == 0 {
		return b.Count, nil
	}
	count := uint64(len(b.Boundaries) - 1)
	for i, given := range b.Boundaries {
		want := uint64(math.MaxUint32)
		if uint64(i) < count {
			want = uint64(i) * ((math.MaxUint32 + 1) / count)
		}
		if count == 0 || !strings.EqualFold(given, boundary(uint32(want))) {
			return 0, statusErrorf(http.StatusNotImplemented, "uneven bundle boundaries are not implemented: give numBundles alone")
		}
	}
	return int(count), nil
}

func boundary(hash uint32) string { return fmt.Sprintf("0x%08x", hash) }

func (a *api) getBundles(r *request) (any, error) {
	n, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	return a.describeBundles(r, n.Name)
}

func (a *api) describeBundles(r *request, name names.Namespace) (bundlesData, error) {
	bundles, err := a.Ownership.Bundles(r.ctx, name.String())
	data := bundlesData{Count: len(bundles), Boundaries: []string{boundary(0)}}
	for _, bundle := range bundles {
		data.Boundaries = append(data.Boundaries, boundary(bundle.High))
	}
	return data, err
}

// namedBundles returns the bundle that the path names, or if it names none, all of the namespace's.
func (a *api) namedBundles(r *request) ([]cluster.Bundle, error) {
	n, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	bundles, err := a.Ownership.Bundles(r.ctx, n.Name.String())
	if named, one := r.pathValues["bundle"]; one && err == nil {
		bundles = slices.DeleteFunc(bundles, func(b cluster.Bundle) bool { return !strings.EqualFold(b.String(), named) })
		if len(bundles) == 0 {
			return nil, preconditionFailed("namespace %s has no bundle %.50q", n.Name, named)
		}
	}
	return bundles, err
}

func (a *api) unloadNamespace(r *request) (any, error) {
	bundles, err := a.namedBundles(r)
	if err != nil {
		return nil, err
	}
	if r.query.Get("destinationBroker") != "" {
		return nil, statusErrorf(http.StatusNotImplemented, "destinationBroker is not implemented")
	}
	defer a.refreshBundleOwners(r)
	return nil, forEach(bundles, func(b cluster.Bundle) error {
		return a.releaseBundle(r, b, func() error { return a.Ownership.Unload(r.ctx, b) })
	})
}

// splitBundle halves a bundle's range. Both halves are placed afresh, whatever the query's unload says.
func (a *api) splitBundle(r *request) (any, error) {
	bundles, err := a.namedBundles(r)
	if err != nil {
		return nil, err
	}
	var at []int64
	if !r.hasNoBody() {
		if err := r.decode(&at, "[]"); err != nil {
			return nil, err
		}
	}
	if algorithm := r.query.Get("splitAlgorithmName"); len(at) > 0 || (algorithm != "" && algorithm != "range_equally_divide") {
		return nil, statusErrorf(http.StatusNotImplemented, "a bundle is split only in the middle, by range_equally_divide")
	}
	bundle := bundles[0]
	if bundle.High-bundle.Low < 2 {
		return nil, preconditionFailed("bundle %s is too narrow to split", bundle)
	}
	defer a.refreshBundleOwners(r)
	return nil, a.releaseBundle(r, bundle, func() error { return a.Ownership.Split(r.ctx, bundle) })
}

// refreshBundleOwners has every broker read the namespace's bundles, which brings its view of their owners up to date.
func (a *api) refreshBundleOwners(r *request) {
	name, _ := r.namespace() // it has been found
	awaitVisible(a, r, v2+"/namespaces/"+name.Path()+"/bundles", func(bundlesData) bool { return true })
}

// releaseBundle asks a bundle's owner to let it go, and asks again if that owner dies or is passing it on.
// A bundle that is no longer there has been split, which lets it go too.
func (a *api) releaseBundle(r *request, bundle cluster.Bundle, ask func() error) error {
	return retry(r, func() error {
		err := ask()
		if err != nil {
			if now, readErr := a.Ownership.Bundles(r.ctx, bundle.Namespace); readErr == nil && !slices.Contains(now, bundle) {
				return nil
			}
		}
		return err
	})
}
