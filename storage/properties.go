package storage

import (
	"context"
	"maps"

	"github.com/geminga-mq/geminga/cluster"
)

// Property returns a value that is stored with the log, or "" if it is not set. It does not block.
func (l *Log) Property(name string) string {
	if properties := l.properties.Load(); properties != nil {
		return (*properties)[name]
	}
	return ""
}

// SetProperty stores a value with the log, durably; "" removes it. Every write of the log's metadata
// repeats all properties, so they are to be few and small. If ctx ends first, it may yet be stored.
func (l *Log) SetProperty(ctx context.Context, name, value string) error {
	return l.runTask(ctx, func(ctx context.Context) error {
		l.settingProperty.Lock()
		defer l.settingProperty.Unlock()
		properties := map[string]string{}
		_, err := l.records.commitHead(ctx, cluster.Change{}, func(h *headRecord) {
			maps.Copy(properties, h.Properties)
			properties[name] = value
			if value == "" {
				delete(properties, name)
			}
			h.Properties = properties
		})
		if err == nil {
			l.properties.Store(&properties)
		}
		return err
	})
}
