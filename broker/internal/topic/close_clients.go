package topic

import "github.com/geminga-mq/geminga/internal/names"

// CloseClients has the clients of a namespace's topics on this node look their topics up again.
func (r *Registry) CloseClients(namespace names.Namespace) {
	for _, t := range r.Loaded() {
		if t.name.Namespace == namespace && !t.rules.Load().system {
			t.closeClients()
		}
	}
}
