// Package memory divides a node's memory budget among its buffers.
package memory

import "cmp"

// Default is the budget of a node that is told none.
const Default = 1 << 30

// Budget is the most memory that a node means to use, in bytes. Zero stands for Default.
//
// The shares of a broker add up to less than half of it. The rest is for what grows with the number of
// connections and topics, for the metadata and Badger, and for garbage between two collections.
type Budget int64

func (b Budget) part(divisor int64) int64 { return cmp.Or(int64(b), Default) / divisor }

// Cache holds the newest entries of all logs.
func (b Budget) Cache() int64 { return b.part(32) }

// Arriving holds large frames while they come in from clients.
func (b Budget) Arriving() int64 { return b.part(16) }

// Publishing holds the messages that have come in and are not yet durable.
func (b Budget) Publishing() int64 { return b.part(16) }

// Reading holds entries on their way from the bookies.
func (b Budget) Reading() int64 { return b.part(16) }

// Delivering holds what clients' sockets have yet to take.
func (b Budget) Delivering() int64 { return b.part(8) }

// Tracking is for remembering which consumer holds, or waits for, which entry.
func (b Budget) Tracking() int64 { return b.part(16) }

// SoftLimit is where the garbage collector is to keep the runtime's memory. The collector passes
// its limit a little under load, and the program's own variables do not count towards it.
func (b Budget) SoftLimit() int64 { return b.part(8) * 7 }
