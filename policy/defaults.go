package policy

import (
	"context"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
)

// Pulsar's dynamic configuration changes a broker's settings while it runs. Here it changes the defaults
// of policies, in one region.
const dynamicSettingPrefix = "setting/"

// settings are a policy's dynamic settings, by name.
type settings map[string]dynamicSetting

// A dynamicSetting reads and changes part of a default, as text. It is given the address of the policy's field, and
// its set reports whether the text was valid.
type dynamicSetting struct {
	get func(field any) string
	set func(field any, text string) bool
	// lenient accepts an invalid value, as programs written for Pulsar expect. The default then applies.
	lenient bool
}

var (
	countSetting       = numberSetting(0, 1, whole[int])
	messageRateSetting = numberSetting(-1, 1, func(r *Rate) *int64 { return &r.Messages })
	byteRateSetting    = numberSetting(-1, 1, func(r *Rate) *int64 { return &r.Bytes })
)

func whole[T any](value *T) *T { return value }

// valueAt returns what a field points to, and makes it if the policy has no default.
func valueAt[T any](field any) *T {
	pointer := field.(**T)
	if *pointer == nil {
		*pointer = new(T)
	}
	return *pointer
}

func boolSetting[T any](part func(*T) *bool) dynamicSetting {
	return dynamicSetting{
		lenient: true,
		get:     func(field any) string { return strconv.FormatBool(*part(valueAt[T](field))) },
		set: func(field any, text string) bool {
			on := strings.EqualFold(text, "true")
			if !on && !strings.EqualFold(text, "false") {
				return false
			}
			*part(valueAt[T](field)) = on
			return true
		},
	}
}

func numberSetting[T any, N ~int | ~int64](least int64, unit N, part func(*T) *N) dynamicSetting {
	return dynamicSetting{
		get: func(field any) string { return strconv.FormatInt(int64(*part(valueAt[T](field))/unit), 10) },
		set: func(field any, text string) bool {
			n, err := strconv.ParseInt(text, 10, 64)
			if err != nil || n < least || n > math.MaxInt64/int64(unit) {
				return false
			}
			*part(valueAt[T](field)) = N(n) * unit
			return true
		},
	}
}

var specsBySetting = func() map[string]*Spec {
	bySetting := map[string]*Spec{}
	for i := range specs {
		for name := range specs[i].settings {
			bySetting[name] = &specs[i]
		}
	}
	return bySetting
}()

// builtInDefaults never discard a message that a subscription still needs.
func builtInDefaults() *Policies {
	p := new(Policies)
	for i := range specs {
		if value := specs[i].defaultValue; value != nil {
			specs[i].field.set(p, value)
		}
	}
	return p
}

// Defaults says what holds where a policy is not set: the levels above a topic, down to this region's dynamic settings.
type Defaults struct {
	store      *store
	tenants    *Tenants
	namespaces *Namespaces
}

// Inherited returns what holds for a topic that sets nothing: the namespace's policies, then the
// tenant's, then the region's defaults. Properties describe their owner alone, so it has none.
func (ds *Defaults) Inherited(name names.Namespace) Policies {
	n, _ := ds.namespaces.Get(name)
	n.Properties = nil
	var tenant Policies
	if t, _ := ds.tenants.Get(name.Tenant); t.MessageTTL > 0 {
		tenant.MessageTTL = &t.MessageTTL
	}
	n.SchemaStrategy = new(n.Strategy())
	return n.Or(tenant).Or(ds.Region())
}

func (ds *Defaults) overrides() map[string]string {
	r, _ := ds.store.Find(regionPath(ds.store.region))
	return fieldsUnder[string](r, dynamicSettingPrefix)
}

// Settings returns the values that an admin has given this region's settings, and the value in force of every one.
func (ds *Defaults) Settings() (given, inForce map[string]string) {
	given, inForce = ds.overrides(), map[string]string{}
	p := ds.Region()
	for name, spec := range specsBySetting {
		inForce[name] = spec.settings[name].get(spec.field.address(&p))
	}
	return given, inForce
}

// Region returns the built-in defaults, with this region's changes.
func (ds *Defaults) Region() Policies {
	p := builtInDefaults()
	for name, text := range ds.overrides() {
		if spec, known := specsBySetting[name]; known { // a newer binary may have set others
			spec.settings[name].set(spec.field.address(p), text)
		}
	}
	return *p
}

// Set changes one of this region's settings, or with nil returns it to its default.
func (ds *Defaults) Set(ctx context.Context, name string, value *string) error {
	spec, known := specsBySetting[name]
	stored := FieldSet{ds.store, regionPath(ds.store.region), dynamicSettingPrefix}
	switch {
	case !known:
		return errcode.Invalid.Errorf("%.200q is no dynamic setting: those are %s", name, strings.Join(slices.Sorted(maps.Keys(specsBySetting)), ", "))
	case value == nil:
		return stored.Set(ctx, name, nil)
	case !spec.settings[name].lenient && !spec.settings[name].set(spec.field.address(new(Policies)), *value):
		return errcode.Invalid.Errorf("%s cannot be %.100q: it takes a whole number, such as 100", name, *value)
	}
	return stored.Set(ctx, name, *value)
}
