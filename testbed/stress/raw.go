package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"google.golang.org/protobuf/encoding/protowire"
)

// A stock client always reads its socket, and is too heavy to run by the thousand. This one speaks
// just enough of the protocol to do neither.

// The numbers of the protocol's commands.
const (
	connect, connected        = 2, 3
	subscribe, success        = 4, 13
	producer, producerSuccess = 5, 17
	send, sendReceipt         = 6, 7
	closeProducer             = 15
	flow                      = 11
	activeChange              = 31
	ping, pong                = 18, 19
)

type raw struct{ *net.TCPConn }

// openSocket returns a connection that has signed in.
func (n *node) openSocket(ctx context.Context) (raw, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", n.address)
	if err != nil {
		return raw{}, err
	}
	r := raw{conn.(*net.TCPConn)}
	// Without this the kernel would swallow megabytes that the node is meant to be left with.
	if err = r.SetReadBuffer(64 << 10); err == nil {
		err = r.call(connect, connected, text(1, "stress"), number(4, 21))
	}
	if err != nil {
		r.Close()
	}
	return r, err
}

// dial returns a connection that is kept alive until the scenario ends.
func (n *node) dial(ctx context.Context) (raw, error) {
	r, err := n.openSocket(ctx)
	// The other loads can keep this process from sending CONNECT in time. A stock client would dial again too.
	for retries := 3; retries > 0 && errors.Is(err, io.EOF); retries-- {
		r, err = n.openSocket(ctx)
	}
	if err != nil {
		return r, err
	}
	ended := make(chan struct{})
	n.atEnd(func() { close(ended); r.Close() })
	go func() {
		for {
			select {
			case <-time.After(20 * time.Second):
				_ = r.send(pong) // whoever cares finds out that it is closed
			case <-ended:
				return
			}
		}
	}()
	return r, nil
}

// subscribe attaches a consumer that stays until the scenario ends.
func (n *node) subscribe(ctx context.Context, t topic, subscription string, mode pulsar.SubscriptionType, permits int) (raw, error) {
	r, err := n.dial(ctx)
	if err == nil {
		err = r.subscribe(t, subscription, mode, permits)
	}
	return r, err
}

// subscribe starts at the earliest message.
func (r raw) subscribe(t topic, subscription string, mode pulsar.SubscriptionType, permits int) error {
	err := r.call(subscribe, success, text(1, t.name()), text(2, subscription), number(3, int(mode)), number(4, 1), number(5, 1), number(13, 1))
	if err != nil {
		return err
	}
	return r.send(flow, number(1, 1), number(2, permits))
}

func number(field protowire.Number, value int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, field, protowire.VarintType), uint64(value))
}

func text(field protowire.Number, value string) []byte {
	return protowire.AppendString(protowire.AppendTag(nil, field, protowire.BytesType), value)
}

func (r raw) send(kind int, fields ...[]byte) error { return r.sendWith(nil, kind, fields...) }

func (r raw) sendWith(message []byte, kind int, fields ...[]byte) error {
	command := append(number(1, kind), text(protowire.Number(kind), string(slices.Concat(fields...)))...)
	sizes := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(4+len(command)+len(message))), uint32(len(command)))
	_, err := r.Write(slices.Concat(sizes, command, message))
	return err
}

// call sends a command, and reads up to its answer.
func (r raw) call(kind int, answer byte, fields ...[]byte) error {
	if err := r.send(kind, fields...); err != nil {
		return err
	}
	return r.await(kind, answer)
}

// publishOnce attaches a producer, stores one message, and closes the producer.
func (r raw) publishOnce(t topic, name string) error {
	if err := r.call(producer, producerSuccess, text(1, t.name()), number(2, 1), number(3, 1), text(4, name)); err != nil {
		return err
	}
	metadata := slices.Concat(text(1, name), number(2, 0), number(3, int(time.Now().UnixMilli())))
	message := slices.Concat(binary.BigEndian.AppendUint32(nil, uint32(len(metadata))), metadata, []byte("m"))
	if err := r.sendWith(message, send, number(1, 1), number(2, 0)); err != nil {
		return err
	}
	if err := r.await(send, sendReceipt); err != nil {
		return err
	}
	return r.call(closeProducer, success, number(1, 1), number(2, 1))
}

// await reads up to the answer to a command.
func (r raw) await(kind int, answer byte) error {
	if err := r.SetReadDeadline(time.Now().Add(time.Minute)); err != nil {
		return err
	}
	for {
		var size [4]byte
		if _, err := io.ReadFull(r, size[:]); err != nil {
			return err
		}
		frame := make([]byte, binary.BigEndian.Uint32(size[:]))
		if _, err := io.ReadFull(r, frame); err != nil {
			return err
		}
		// The kind follows the command's size and one tag.
		if got := frame[5]; got == answer {
			return r.SetReadDeadline(time.Time{})
		} else if got != ping && got != activeChange {
			return fmt.Errorf("command %d was answered with %q", kind, frame)
		}
	}
}
