package binary

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// A slow client is left alone while there is memory for everybody. Once others wait for the memory that it holds, its
// connection is closed. It loses nothing: a message without a receipt or an ack is sent again.

const (
	pressureCheckInterval = 500 * time.Millisecond
	// A reader is slow if it would need more than slowReaderTicks to take what is queued for it.
	slowReaderTicks = 20
	// A sender is slow if less than slowSenderBytes bytes of a large frame come within slowSenderTicks.
	slowSenderBytes, slowSenderTicks = 128 << 10, 20
)

var (
	errSlowReader = errors.New("it takes its messages too slowly, and others need the memory (memoryBudget)")
	errSlowSender = errors.New("it sends a large frame too slowly, and others need the memory (memoryBudget)")
)

// shedSlowClients closes the connections that keep others from the node's buffers.
func (s *Server) shedSlowClients(context.Context) {
	s.publishBudget.tick()
	sendersWait := s.frameBudget.tick()
	s.deliveryCredit.grantQueued(0) // the pool may have grown
	_, readersWait := s.deliveryCredit.state()
	if !sendersWait && !readersWait {
		return
	}
	clients := s.connected()
	if readersWait {
		for _, c := range slowReaders(clients, s.deliveryCredit.size()/4) {
			s.shed(c, errSlowReader)
		}
	}
	for _, c := range clients {
		if sendersWait && c.intake.sendsSlowly() {
			s.shed(c.conn, errSlowSender)
		}
	}
}

func (s *Server) shed(c *conn, why error) {
	if c.ctx.Err() == nil {
		s.shedConns.Add(1)
		c.logCloseReason(why)
		c.close()
	}
}

// slowReaders returns the connections to close so that slow ones hold no more than tolerated.
// Those nearest to their end stay, so that some always finish.
func slowReaders(clients []*client, tolerated int) (excess []*conn) {
	type reader struct {
		*conn
		held, ticks int
	}
	var slow []reader
	for _, c := range clients {
		if held, ticks := c.conn.out.tick(); ticks > slowReaderTicks {
			slow = append(slow, reader{c.conn, held, ticks})
		}
	}
	slices.SortFunc(slow, func(a, b reader) int { return cmp.Compare(a.ticks, b.ticks) })
	for _, r := range slow {
		tolerated -= r.held
		if tolerated < 0 {
			excess = append(excess, r.conn)
		}
	}
	return excess
}

// Collectors returns the metrics of the server's buffers.
func (s *Server) Collectors() []prometheus.Collector {
	gauge := func(name, help string, value func() int64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	return []prometheus.Collector{
		gauge("geminga_publish_buffer_bytes", "Size of the messages that were received and are not yet durable.", s.publishBudget.inUse),
		gauge("geminga_delivery_buffer_bytes", "Memory set aside for what clients' sockets have yet to take.", func() int64 {
			used, _ := s.deliveryCredit.state()
			return int64(used)
		}),
		prometheus.NewCounterFunc(prometheus.CounterOpts{
			Name: "geminga_slow_connections_closed_total",
			Help: "Connections closed because they held memory that others waited for.",
		}, func() float64 { return float64(s.shedConns.Load()) }),
	}
}
