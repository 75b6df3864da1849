package binary

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// The limits on what a client can have the node keep for it. docs/limits.md lists them all.

const (
	// maxLabel bounds a consumer's name and a client's version, which stats show.
	maxLabel = 1024
	// These bound the properties of one producer, consumer or subscription.
	maxProperties    = 256
	maxPropertyBytes = 16 << 10
	// A request is kept until it is answered, so it counts once more for each requestUnit of its size.
	requestUnit = 8 << 10
	// maxReplicateTo bounds a message's replication list, which is stored apart from it.
	maxReplicateTo = 256
)

func checkLabel(what, text string) error {
	if len(text) > maxLabel {
		return notAllowed("the %s is %d bytes long, and the limit is %d", what, len(text), maxLabel)
	}
	return nil
}

func checkProperties(owner string, properties []*pb.Property) error {
	size := 0
	for _, property := range properties {
		size += len(property.GetKey()) + len(property.GetValue())
	}
	if len(properties) > maxProperties || size > maxPropertyBytes {
		return notAllowed("the %s has %d properties of %d bytes, and the limits are %d of them and %d bytes in all",
			owner, len(properties), size, maxProperties, maxPropertyBytes)
	}
	return nil
}

// reportFrameTooLarge tells a client the size limit, if that is why its connection is closing. A relayed connection is
// not told: the error would end its WebSocket, which otherwise reconnects and goes on.
func (c *conn) reportFrameTooLarge(why error) {
	if !errors.Is(why, wire.ErrTooLarge) || !c.connected || c.isRelayed() {
		return
	}
	c.fail(noRequestID, notAllowed("%v", why))
	c.out.finish()
	// The client may not read until it has written the rest, and closing over unread input would lose the answer.
	if c.socket.SetReadDeadline(time.Now().Add(closeGracePeriod)) == nil {
		_, _ = io.Copy(io.Discard, c.socket) // it is closed either way
	}
}

// acquireClientSlot counts one more producer, consumer or topic watcher on the node. Its error is retryable, since
// clients that reconnect after a bundle has moved would otherwise give up for good.
func (s *Server) acquireClientSlot() error {
	if limit := int64(s.options.MaxAttached); s.attached.Add(1) > limit {
		s.attached.Add(-1)
		return fmt.Errorf("the node has reached its limit of %d producers and consumers (broker.maxProducersAndConsumers)", limit)
	}
	return nil
}

func (s *Server) releaseClientSlots(count int) { s.attached.Add(-int64(count)) }
