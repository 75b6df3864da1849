package drill

import (
	"context"
	"fmt"
	"net/http"
	"strings"
)

// How a region's metadata store is filled: with namespaces that have all the properties they may.

const (
	smallMetadataQuota = "GEMINGA_METADATA_QUOTA=8MiB"
	// maxFillers hold four times that quota.
	maxFillers                     = 560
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
	for count, full := 0, false; !full; count++ {
		if count == maxFillers {
			return "", fmt.Errorf("%s took %d MiB of properties, and refused nothing", region, count*fillerProperties*propertySize>>20)
		}
		path := fillerPath(fmt.Sprint(len(e.history.Steps), "-", count))
		e.site.fillers = append(e.site.fillers, path)
		err := e.eventually(ctx, func() error {
			err := e.admin.call(ctx, region, http.MethodPut, path, map[string]any{"properties": properties}, nil)
			if full = hasStatus(err, http.StatusInsufficientStorage); full || hasStatus(err, http.StatusConflict) {
				return nil
			}
			return err
		})
		if err != nil {
			return "", err
		}
		remark = fmt.Sprintf("refused after %d namespaces", count)
	}
	e.site.metadataFull = true
	return remark, e.awaitProblem(ctx, region, "metadata store")
}

// freeMetadata deletes those namespaces, and waits until the region takes an admin's write again.
func (e *exercise) freeMetadata(ctx context.Context) error {
	fillers, region := e.site.fillers, e.site.filledThrough
	e.site.fillers, e.site.filledThrough, e.site.metadataFull = nil, "", false
	e.noteTroubles()
	remove := func(region, path string) error {
		return e.eventually(ctx, func() error {
			err := e.admin.call(ctx, region, http.MethodDelete, path, nil, nil)
			if hasStatus(err, http.StatusNotFound) {
				return nil
			}
			return err
		})
	}
	for _, path := range fillers {
		if err := remove(region, path); err != nil {
			return err
		}
	}
	probe := fillerPath(fmt.Sprint(len(e.history.Steps)))
	err := e.eventually(ctx, func() error {
		err := e.admin.call(ctx, region, http.MethodPut, probe, nil, nil)
		if hasStatus(err, http.StatusConflict) {
			return nil
		}
		return err
	})
	if err != nil {
		return err
	}
	return remove(region, probe)
}
