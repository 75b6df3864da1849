package drill

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

const (
	smallMetadataQuota = "GEMINGA_METADATA_QUOTA=8MiB"
	// maxFillers hold four times that quota.
	maxFillers                     = 560
	fillersAtOnce                  = 8
	fillerProperties, propertySize = 15, 4000
)

// metadataFiller fills the metadata stores with namespaces that have all the properties they may, and frees them again.
type metadataFiller struct {
	admin admin
	// region is the one that took the namespaces, until it is freed, and full says that it has refused one.
	region string
	full   bool
	paths  []string // of the namespaces that exist
	serial int      // keeps their names apart
}

func (f *metadataFiller) newPath() string {
	f.serial++
	return fmt.Sprint("/admin/v2/namespaces/public/drill-filler-", f.serial)
}

// fill creates namespaces until the region refuses one for lack of room.
func (f *metadataFiller) fill(ctx context.Context, region string) (remark string, err error) {
	f.region = region
	properties := map[string]string{}
	for i := range fillerProperties {
		properties[fmt.Sprint("filler-", i)] = strings.Repeat("x", propertySize)
	}
	var full atomic.Bool
	count := 0
	for !full.Load() {
		if count >= maxFillers {
			return "", fmt.Errorf("%s took %d MiB of properties, and refused nothing", region, count*fillerProperties*propertySize>>20)
		}
		var paths []string
		for range fillersAtOnce {
			paths, count = append(paths, f.newPath()), count+1
		}
		f.paths = append(f.paths, paths...)
		err := f.each(ctx, paths, func(path string) error {
			err := f.admin.call(ctx, region, http.MethodPut, path, map[string]any{"properties": properties}, nil)
			if hasStatus(err, http.StatusInsufficientStorage) {
				full.Store(true)
				return nil
			}
			return unless(err, http.StatusConflict)
		})
		if err != nil {
			return "", err
		}
	}
	f.full = true
	return fmt.Sprintf("refused within %d namespaces", count), nil
}

// free deletes half of the namespaces, and waits until the region takes a new one.
func (f *metadataFiller) free(ctx context.Context) error {
	region, doomed := f.region, f.paths[:len(f.paths)/2]
	if region == "" {
		return nil
	}
	f.paths, f.region, f.full = f.paths[len(doomed):], "", false
	for paths := range slices.Chunk(doomed, fillersAtOnce) {
		err := f.each(ctx, paths, func(path string) error {
			return unless(f.admin.call(ctx, region, http.MethodDelete, path, nil, nil), http.StatusNotFound)
		})
		if err != nil {
			return err
		}
	}
	path := f.newPath()
	return f.admin.retry(ctx, func() error {
		return unless(f.admin.call(ctx, region, http.MethodPut, path, nil, nil), http.StatusConflict)
	})
}

// each makes a call for all the paths at once, each until it succeeds.
func (f *metadataFiller) each(ctx context.Context, paths []string, call func(path string) error) error {
	errs := make([]error, len(paths))
	var calling sync.WaitGroup
	for i, path := range paths {
		calling.Go(func() { errs[i] = f.admin.retry(ctx, func() error { return call(path) }) })
	}
	calling.Wait()
	return cmp.Or(errs...)
}
