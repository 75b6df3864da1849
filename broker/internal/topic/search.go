package topic

import "context"

// search returns the first entry that was published at or after a time, by its producer's clock.
func (t *Topic) search(ctx context.Context, millis int64) (int64, error) {
	return t.searchIn(ctx, wholeLog{t.log}, millis)
}

func (t *Topic) searchIn(ctx context.Context, log readable, millis int64) (int64, error) {
	index, err := log.Search(ctx, millis)
	if err != nil {
		return 0, refuse(Unavailable, "searching %s: %v", t.name, err)
	}
	return index, nil
}
