package main

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// appendAndSync measures the disk's own limit: one writer that syncs after each write of so many messages.
func appendAndSync(messages int) func(context.Context, *trial) (figures, error) {
	return func(ctx context.Context, t *trial) (figures, error) {
		file, err := os.CreateTemp(t.dir, "")
		if err != nil {
			return nil, err
		}
		defer os.Remove(file.Name())
		defer file.Close()
		block := make([]byte, messages*messageSize)
		_, _ = rand.Read(block) // never fails
		measured, _, err := t.warmAndMeasure(ctx, func(d time.Duration) error {
			for began := time.Now(); time.Since(began) < d && ctx.Err() == nil; {
				start := time.Now()
				_, err := file.Write(block)
				if err := errors.Join(err, syncData(file)); err != nil {
					return err
				}
				t.meter.ToReceipt.Record(time.Since(start))
				t.meter.Receipted.Add(int64(messages))
			}
			return ctx.Err()
		})
		if err == nil {
			measured.addLatency(&t.meter.ToReceipt)
		}
		return measured, err
	}
}

// evict drops a folder's files from the kernel's page cache, so that they are next read from the disk.
// Pages that a running server has mapped stay.
func evict(dir string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			var file *os.File
			if file, err = os.Open(path); err == nil {
				err = errors.Join(syncData(file), dropPages(file), file.Close())
			}
		}
		if errors.Is(err, fs.ErrNotExist) { // a running server has removed it
			return nil
		}
		return err
	})
}
