package policy

import (
	"cmp"
	"context"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// A region's resource groups are fields of its record.
const resourceGroupPrefix = "resourceGroup/"

// A ResourceGroup bounds what all the namespaces that name it publish and are sent in a region, in each second. A limit of
// 0 or less is no limit.
type ResourceGroup struct {
	PublishMessages  int32 `json:"publishRateInMsgs"`
	PublishBytes     int64 `json:"publishRateInBytes"`
	DispatchMessages int32 `json:"dispatchRateInMsgs"`
	DispatchBytes    int64 `json:"dispatchRateInBytes"`
}

// ResourceGroups keeps this region's resource groups. Regions differ in what they can carry, so each has its own, while a
// namespace names its group for all of them.
type ResourceGroups struct{ store *store }

func (gs *ResourceGroups) All() map[string]ResourceGroup {
	r, _ := gs.store.Find(regionPath(gs.store.region))
	return fieldsUnder[ResourceGroup](r, resourceGroupPrefix)
}

func (gs *ResourceGroups) Get(name string) (ResourceGroup, bool) {
	r, _ := gs.store.Find(regionPath(gs.store.region))
	if group := record.Value[*ResourceGroup](r, resourceGroupPrefix+name); group != nil {
		return *group, true
	}
	return ResourceGroup{}, false
}

// Change edits a group. One that does not exist is made, and starts with no limit.
func (gs *ResourceGroups) Change(ctx context.Context, name string, edit func(*ResourceGroup) error) error {
	return gs.store.update(ctx, regionPath(gs.store.region), func(r record.Record) (record.Record, error) {
		group, exists := gs.Get(name)
		if !exists {
			group = ResourceGroup{-1, -1, -1, -1}
		}
		err := edit(&group)
		return gs.store.setFields(r, fields{resourceGroupPrefix + name: group}), cmp.Or(checkResourceGroupName(name), err,
			require(min(int64(group.PublishMessages), group.PublishBytes, int64(group.DispatchMessages), group.DispatchBytes) >= -1,
				"a rate cannot be below -1, which means no limit"))
	})
}

func checkResourceGroupName(name string) error { return checkName("resource group", name) }

// Delete removes a group that no namespace served in this region names.
func (gs *ResourceGroups) Delete(ctx context.Context, name string) error {
	return gs.store.update(ctx, regionPath(gs.store.region), func(r record.Record) (record.Record, error) {
		if _, exists := gs.Get(name); !exists {
			return r, errcode.NotFound.Errorf("region %s has no resource group %.200q", gs.store.region, name)
		}
		for namespace, held := range gs.store.namespacesWith(ResourceGroupPolicy) {
			if record.Value[string](held, ResourceGroupPolicy) == name && gs.store.regionsIn(namespace, held).ServedIn(gs.store.region) {
				return r, errcode.Invalid.Errorf("resource group %s is in use: remove it from namespace %s first", name, namespace)
			}
		}
		return gs.store.setFields(r, fields{resourceGroupPrefix + name: nil}), nil
	})
}
