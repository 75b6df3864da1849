package geo

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/url"
	"strings"
)

// Every NATS message is an envelope and a body. Numbers are big-endian.
//
//	1  version
//	4  CRC-32C of all that follows, since over a WAN TCP's checksum lets errors through
//	1  kind
//	8  boot    random for each start of the sending node
//	8  number  of the datagram or stream, growing within a boot; in a ping, a time for its pong to echo
//	4  size    of the whole datagram
//	4  offset  of this chunk in it
//	   the sender's region, its node, the region meant, the service: each a length byte and text
const (
	envelopeVersion = 1
	kindAt          = 5
	fixedSize       = 30
	maxText         = 255
	maxHeader       = fixedSize + 4*(1+maxText)

	maxDatagram = 64 << 20
	// Each chunk that arrives is a sign of life, so a link stays up while it moves one per silenceLimit.
	chunkSize = 64 << 10
)

type kind byte

const (
	kindPing kind = iota + 1
	kindPong
	kindUnknownRegionPong // from a region that has not heard of the one that pinged it
	kindChunk
	kindCompressedChunk // one S2 block
	kindRejectingPong   // from a region that takes nothing from the one that pinged it
	kindPacket
	kindCompressedPacket // its fragments are one S2 block
	kindAck
)

type envelope struct {
	kind           kind
	bootID, number uint64
	size, offset   int
	from           Address
	to             string
	service        string
}

var (
	castagnoli   = crc32.MakeTable(crc32.Castagnoli)
	errMalformed = errors.New("it is damaged, or not from a Geminga node")
)

// encode returns the whole message.
func (e *envelope) encode(body []byte) []byte { return checksummed(append(e.appendTo(nil), body...)) }

// appendTo appends the envelope, with its checksum left blank.
func (e *envelope) appendTo(dst []byte) []byte {
	dst = append(dst, envelopeVersion, 0, 0, 0, 0, byte(e.kind))
	dst = binary.BigEndian.AppendUint64(dst, e.bootID)
	dst = binary.BigEndian.AppendUint64(dst, e.number)
	dst = binary.BigEndian.AppendUint32(dst, uint32(e.size))
	dst = binary.BigEndian.AppendUint32(dst, uint32(e.offset))
	for _, text := range [...]string{e.from.Region, e.from.Node, e.to, e.service} {
		dst = append(append(dst, byte(len(text))), text...)
	}
	return dst
}

// checksummed fills in a message's checksum.
func checksummed(message []byte) []byte {
	binary.BigEndian.PutUint32(message[1:], crc32.Checksum(message[5:], castagnoli))
	return message
}

func parseEnvelope(data []byte) (e envelope, body []byte, err error) {
	if len(data) > 0 && data[0] > envelopeVersion {
		return e, nil, fmt.Errorf("it has link format %d, which is newer than this binary's %d: upgrade this node", data[0], envelopeVersion)
	}
	if len(data) < fixedSize || data[0] != envelopeVersion || binary.BigEndian.Uint32(data[1:]) != crc32.Checksum(data[5:], castagnoli) {
		return e, nil, errMalformed
	}
	size, offset := binary.BigEndian.Uint32(data[22:]), binary.BigEndian.Uint32(data[26:])
	if size > maxDatagram || offset > size {
		return e, nil, errMalformed
	}
	e.kind, e.size, e.offset = kind(data[kindAt]), int(size), int(offset)
	e.bootID = binary.BigEndian.Uint64(data[6:])
	e.number = binary.BigEndian.Uint64(data[14:])
	body = data[fixedSize:]
	for _, text := range [...]*string{&e.from.Region, &e.from.Node, &e.to, &e.service} {
		if len(body) == 0 || len(body) <= int(body[0]) {
			return e, nil, errMalformed
		}
		end := 1 + int(body[0])
		*text, body = string(body[1:end]), body[end:]
	}
	return e, body, nil
}

// Subjects name the region that they lead to, so that regions can share one NATS, and the region that
// they come from, so that a NATS server's permissions can hold each to its own name:
//
//	geminga.<to>.hello.<from>        any one node
//	geminga.<to>.node.<node>.<from>  that node
//	geminga.<to>.reply.<from>.>      signs of life, back to the dialler
const anyHello = "geminga.*.hello.*"

// wildcard, in place of a name, makes a subject a pattern. No name can be spelt so.
const wildcard = "*"

func helloSubject(to, from string) string {
	return "geminga." + subjectToken(to) + ".hello." + subjectToken(from)
}

func nodeSubject(to Address, from string) string {
	return "geminga." + subjectToken(to.Region) + ".node." + subjectToken(to.Node) + "." + subjectToken(from)
}

func replyPrefix(to, from string) string {
	return "geminga." + subjectToken(to) + ".reply." + subjectToken(from)
}

// sentBy reports whether a hello's or a node's subject is that of the named sender.
func sentBy(subject, region string) bool {
	return region != wildcard && subject[strings.LastIndexByte(subject, '.')+1:] == subjectToken(region)
}

// isSendersReplySubject reports whether reply belongs to the sender of subject. No permission covers a reply
// subject, so a sender could otherwise have this node publish wherever it liked.
func isSendersReplySubject(reply, subject string) bool {
	parts := strings.Split(subject, ".")
	return strings.HasPrefix(reply, "geminga."+parts[1]+".reply."+parts[len(parts)-1]+".")
}

// subjectToken escapes a name, which may contain the dots that split a subject.
func subjectToken(name string) string {
	if name == wildcard {
		return name
	}
	return strings.ReplaceAll(url.QueryEscape(name), ".", "%2E")
}
