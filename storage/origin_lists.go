package storage

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
)

// originListsProperty keeps a log's OriginLists, as a JSON list of originList.
const originListsProperty = "originLists"

// OriginLists names, for each origin whose region had a replication list of its own for the topic, all the regions
// that may get its entries. It outlasts that region's disks. It is never changed.
type OriginLists map[Origin][]string

type originList struct {
	Region      string   `json:"region"`
	Incarnation uint64   `json:"life,string"`
	Only        []string `json:"only"`
}

// Allow reports whether a region may get an origin's entries.
func (lists OriginLists) Allow(region string, origin Origin) bool {
	only, bound := lists[origin]
	return !bound || origin.Region == region || slices.Contains(only, region)
}

// Narrow returns those of some marks whose entries a region may get.
func (lists OriginLists) Narrow(region string, marks Marks) Marks {
	if len(lists) > 0 {
		marks = maps.Clone(marks)
		maps.DeleteFunc(marks, func(origin Origin, _ uint64) bool { return !lists.Allow(region, origin) })
	}
	return marks
}

// OriginLists returns the lists as they are stored. It does not block.
func (rp *Replication) OriginLists() OriginLists {
	if lists := rp.lists.Load(); lists != nil {
		return *lists
	}
	return nil
}

// SetOriginLists stores the lists, durably. One call may run at a time.
func (rp *Replication) SetOriginLists(ctx context.Context, lists OriginLists) error {
	var records []originList
	for origin, only := range lists {
		records = append(records, originList{origin.Region, origin.Incarnation, only})
	}
	encoded, err := json.Marshal(records)
	if len(records) == 0 {
		encoded = nil
	}
	if err == nil {
		err = rp.properties.Set(ctx, originListsProperty, string(encoded))
	}
	if err == nil {
		rp.lists.Store(&lists)
		rp.scanHandle.MarkActive()
	}
	return err
}

func (rp *Replication) loadOriginLists() error {
	encoded := rp.properties.Get(originListsProperty)
	if encoded == "" {
		return nil
	}
	var records []originList
	if err := json.Unmarshal([]byte(encoded), &records); err != nil {
		return fmt.Errorf("its origins' replication lists are damaged: %w", err)
	}
	lists := OriginLists{}
	for _, r := range records {
		lists[Origin{r.Region, r.Incarnation}] = r.Only
	}
	rp.lists.Store(&lists)
	return nil
}
