package geo

import (
	"net/url"
	"strings"
)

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
