package tasks

import "golang.org/x/sync/errgroup"

// fanOut is how many topics, nodes or regions one request works on at a time.
const fanOut = 16

// All does some work for every item, a few at a time, even after one has failed. It returns the first error.
func All[T any](items []T, work func(T) error) error {
	_, err := Map(items, func(item T) (struct{}, error) { return struct{}{}, work(item) })
	return err
}

// Map is All for work that has results, which keep the items' order.
func Map[T, R any](items []T, work func(T) (R, error)) ([]R, error) {
	results := make([]R, len(items))
	var running errgroup.Group
	running.SetLimit(fanOut)
	for i, item := range items {
		running.Go(func() (err error) {
			results[i], err = work(item)
			return err
		})
	}
	return results, running.Wait()
}
