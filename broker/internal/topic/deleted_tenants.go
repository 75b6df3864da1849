package topic

import "context"

type superuserKey struct{}

// ForSuperuser marks a context as that of a superuser's call.
func ForSuperuser(ctx context.Context) context.Context {
	return context.WithValue(ctx, superuserKey{}, true)
}

// checkTenantGeneration keeps what a deleted tenant has left from the next of its name, whose grants and admins
// would otherwise reach it.
func (r *Registry) checkTenantGeneration(ctx context.Context, s *topicHandle) error {
	if s.deleteConflict == nil || ctx.Value(superuserKey{}) == true || s.generation[0] >= r.catalog.Generations(s.name).Current[0] {
		return nil
	}
	return refuse(NotAllowed, "topic %s is kept from a deleted tenant of the same name, and only a superuser can read it", s.name)
}
