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

// How a region's metadata store is filled: with namespaces that have all the properties they may.

const (
	smallMetadataQuota = "GEMINGA_METADATA_QUOTA=8MiB"
	// maxFillers hold four times that quota.
	maxFillers                     = 560
	fillersAtOnce                  = 8
	fillerProperties, propertySize = 15, 4000
)

func fillerPath(name string) string { return "/admin/v2/namespaces/public/drill-filler-" + name }

// fillMetadata creates namespaces until the region refuses one for lack of room, and waits until its status says so.
func (e *exercise) fillMetadata(ctx context.Context, region string) (remark string, err error) {
	e.site.filledThrough = region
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
			paths, count = append(paths, fillerPath(fmt.Sprint(len(e.history.Steps), "-", count))), count+1
		}
		e.site.fillers = append(e.site.fillers, paths...)
		err := e.eachFiller(ctx, paths, func(path string) error {
			err := e.admin.call(ctx, region, http.MethodPut, path, map[string]any{"properties": properties}, nil)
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
	e.site.metadataFull = true
	return fmt.Sprintf("refused within %d namespaces", count), e.awaitProblem(ctx, region, "metadata store")
}

// freeMetadata deletes half of those namespaces, and waits until the region takes a new one.
func (e *exercise) freeMetadata(ctx context.Context) error {
	s := e.site
	region, doomed := s.filledThrough, s.fillers[:len(s.fillers)/2]
	if region == "" {
		return nil
	}
	s.fillers, s.filledThrough, s.metadataFull = s.fillers[len(doomed):], "", false
	e.noteTroubles()
	for paths := range slices.Chunk(doomed, fillersAtOnce) {
		err := e.eachFiller(ctx, paths, func(path string) error {
			return unless(e.admin.call(ctx, region, http.MethodDelete, path, nil, nil), http.StatusNotFound)
		})
		if err != nil {
			return err
		}
	}
	return e.eventually(ctx, func() error {
		return unless(e.admin.call(ctx, region, http.MethodPut, fillerPath(fmt.Sprint(len(e.history.Steps))), nil, nil), http.StatusConflict)
	})
}

// eachFiller makes a call for all the paths at once, each until it succeeds.
func (e *exercise) eachFiller(ctx context.Context, paths []string, call func(path string) error) error {
	errs := make([]error, len(paths))
	var calling sync.WaitGroup
	for i, path := range paths {
		calling.Go(func() { errs[i] = e.eventually(ctx, func() error { return call(path) }) })
	}
	calling.Wait()
	return cmp.Or(errs...)
}

// unless takes a refusal with the status for success.
func unless(err error, status int) error {
	if hasStatus(err, status) {
		return nil
	}
	return err
}
