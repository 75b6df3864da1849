package cluster

import (
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cluster/internal/etcd"
)

const regionsPrefix = "/geminga/"

func rootOf(region string) string { return regionsPrefix + region + "/" }

// ReadStopped is Store.List for the folder of a metadata member that is not running, which it leaves as it is.
// It returns what the member last heard, or nothing if the folder has no member.
func ReadStopped(dir, region, prefix string) (records []Record, err error) {
	keys, err := etcd.ReadStopped(dir)
	store := Store{root: rootOf(region)}
	for key, kv := range keys {
		if strings.HasPrefix(key, store.root+prefix) {
			records = append(records, store.record(kv))
		}
	}
	slices.SortFunc(records, func(a, b Record) int { return strings.Compare(a.Key, b.Key) })
	return records, err
}
