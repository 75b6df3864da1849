package auth

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"sync/atomic"
)

const maxFile = 16 << 20

type reloader interface{ reload(*slog.Logger) }

// watchedFile is what a file held when it was last valid. Contents are compared, since a time stamp misses
// two writes in one tick, and a mounted secret is replaced behind a link.
type watchedFile[T any] struct {
	setting, path string
	parse         func([]byte) (T, error)
	value         atomic.Pointer[T]

	sum     [sha256.Size]byte
	problem string // the last that was logged
}

func watch[T any](setting, path string, parse func([]byte) (T, error)) (*watchedFile[T], error) {
	w := &watchedFile[T]{setting: setting, path: path, parse: parse}
	if _, err := w.read(); err != nil {
		return nil, fmt.Errorf("%s: %w", setting, err)
	}
	return w, nil
}

func (w *watchedFile[T]) get() T { return *w.value.Load() }

func (w *watchedFile[T]) read() (changed bool, err error) {
	data, err := readFile(w.path)
	if err != nil {
		return false, err
	}
	sum := sha256.Sum256(data)
	if sum == w.sum {
		return false, nil
	}
	value, err := w.parse(data)
	if err != nil {
		return false, fmt.Errorf("%s: %w", w.path, err)
	}
	w.sum = sum
	w.value.Store(&value)
	return true, nil
}

func (w *watchedFile[T]) reload(logger *slog.Logger) {
	changed, err := w.read()
	if err == nil {
		w.problem = ""
		if changed {
			logger.Info("reloaded a file", "setting", w.setting, "file", w.path)
		}
	} else if err.Error() != w.problem {
		w.problem = err.Error()
		logger.Warn("a file cannot be reloaded, so what it held before still counts", "setting", w.setting, "error", err)
	}
}

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		// What names no file may be the secret itself, put where its path belongs.
		return nil, fmt.Errorf("the file cannot be opened: %w", failed.Err)
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("%s is larger than %d bytes", path, maxFile)
	}
	return data, err
}
