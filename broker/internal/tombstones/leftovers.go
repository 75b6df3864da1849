package tombstones

import (
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
)

// reviewInterval is how often leftovers are looked for anyway: a namespace may come and go between two rounds.
const reviewInterval = 10 * time.Minute

// leftoverCleaner removes what a region has outside its catalog of the tenants and namespaces that have been deleted,
// wherever that was done. This needs no word from other regions.
type leftoverCleaner struct {
	Options
	// known has the tenants and namespaces as they were at the last review that left nothing, which was at reviewed.
	known    []string
	reviewed time.Time
}

func (l *leftoverCleaner) overdue() bool { return time.Since(l.reviewed) > reviewInterval }

// remove reports whether any are left for later.
func (l *leftoverCleaner) remove(ctx context.Context) (left bool, err error) {
	var present []string
	for _, tenant := range l.Catalog.Tenants.Names() {
		present = append(present, tenant)
		for _, namespace := range l.Catalog.Namespaces.Names(tenant) {
			present = append(present, namespace.String())
		}
	}
	slices.Sort(present)
	gone := func(name string) bool {
		_, found := slices.BinarySearch(present, name)
		return !found
	}
	if l.overdue() || slices.ContainsFunc(l.known, gone) {
		if err = l.PruneChanges(ctx); err == nil {
			left, err = l.forgetBundles(ctx)
		}
		l.reviewed = time.Now()
		if left || err != nil {
			l.known = []string{""} // which is gone at the next round too
			return true, err
		}
	}
	l.known = present
	return false, nil
}

// forgetBundles deletes the bundles of deleted namespaces. It spares one that still has logs, since only a bundle's
// owner can delete or serve those.
func (l *leftoverCleaner) forgetBundles(ctx context.Context) (left bool, err error) {
	namespaces, err := l.Ownership.Namespaces(ctx)
	if err == nil {
		err = l.Catalog.Refresh(ctx)
	}
	if err != nil {
		return true, err
	}
	for _, text := range namespaces {
		namespace, malformed := names.ParseNamespace(text)
		if _, exists := l.Catalog.Namespaces.Get(namespace); exists || malformed != nil {
			continue
		}
		logs, err := l.Storage.Logs(ctx, text+"/")
		if err == nil && len(logs) == 0 {
			err = l.Ownership.DeleteBundles(ctx, text)
		}
		left = left || len(logs) > 0
		if err != nil {
			return true, err
		}
	}
	return left, nil
}
