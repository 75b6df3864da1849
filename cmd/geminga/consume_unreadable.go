package main

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
)

// unreadableEntries records the first entry that the client library discards. The library reports those only in its
// log.
type unreadableEntries struct {
	once  sync.Once
	found chan struct{} // closed once first is set
	first error
}

// err returns the first that was found, if any.
func (u *unreadableEntries) err() error {
	select {
	case <-u.found:
		return u.first
	default:
		return nil
	}
}

// unreadableHandler is a slog.Handler for the library.
type unreadableHandler struct {
	*unreadableEntries
	id string // of the entry, if a record's attributes name it
}

func (unreadableHandler) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn
}

func (h unreadableHandler) WithGroup(string) slog.Handler { return h }

func (h unreadableHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	type messageID interface {
		GetLedgerId() uint64
		GetEntryId() uint64
	}
	for _, attr := range attrs {
		if id, ok := attr.Value.Any().(messageID); ok {
			h.id = fmt.Sprintf("%d:%d", id.GetLedgerId(), id.GetEntryId())
		}
	}
	return h
}

func (h unreadableHandler) Handle(_ context.Context, record slog.Record) error {
	var what string
	switch text := record.Message; {
	case strings.Contains(text, "corrupted message"):
		what = "entry " + h.id + " cannot be opened"
	case strings.Contains(text, "due to decryption"):
		what = "a message is encrypted"
	case strings.Contains(text, "unexpected chunk"):
		what = "a chunked message lacks some of its chunks"
	default:
		return nil
	}
	h.once.Do(func() {
		h.first = fmt.Errorf("%s, so it was not written, and stays in the backlog. "+
			"Read it with another client, or pass over it with geminga admin topics skip", what)
		close(h.found)
	})
	return nil
}
