package topic

import "context"

type superuserKey struct{}

// ForSuperuser marks a context as that of a superuser's call.
func ForSuperuser(ctx context.Context) context.Context {
	return context.WithValue(ctx, superuserKey{}, true)
}

// checkTenantGeneration refuses access to a topic that is left from a deleted tenant. The grants and admins of a new
// tenant of that name would otherwise reach it.
func (r *Registry) checkTenantGeneration(ctx context.Context, handle *topicHandle) error {
	if handle.deleteConflict == nil || ctx.Value(superuserKey{}) == true || handle.generation[0] >= r.catalog.Deletes.Generations(handle.name).Current[0] {
		return nil
	}
	return refuse(NotAllowed, "topic %s is kept from a deleted tenant of the same name, and only a superuser can read it", handle.name)
}
