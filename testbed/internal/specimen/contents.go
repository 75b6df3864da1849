// Package specimen is the format of the data folders that each release leaves behind, for later ones to open.
// A specimen is never written again, so a field here may be added, but not changed or removed.
package specimen

import "encoding/json"

// Contents is what a specimen must be found to hold. It comes from what was written, not from reading back.
type Contents struct {
	// Version is that of the binary which wrote it.
	Version string
	Regions []string
	// Nodes is how many each region has, if more than one.
	Nodes   int `json:",omitempty"`
	Answers []Answer
	Streams []Stream
}

// Answer is what a region must say to a GET. An object may have gained fields, and null stands for no body.
type Answer struct {
	Region, Path string
	Body         json.RawMessage
}

// Stream is all that a subscription has left to deliver, in order. Without a subscription, it is what a reader gets.
type Stream struct {
	Region, Topic     string
	Subscription      string `json:",omitempty"`
	Shared, Compacted bool   `json:",omitempty"`
	Messages          []Message
}

// Message is one delivery.
type Message struct {
	Key string `json:",omitempty"`
	// Value is the payload or, if it is Typed, its JSON as decoded by the schema that it was sent with.
	Value      string
	Typed      bool              `json:",omitempty"`
	Properties map[string]string `json:",omitempty"`
	// From is the region that it was copied from. One that is no copy has the Ledger and Entry of its receipt.
	From          string `json:",omitempty"`
	Ledger, Entry int64  `json:",omitempty"`
}
