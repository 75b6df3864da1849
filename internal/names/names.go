// Package names parses and checks the names of regions, nodes, tenants, namespaces, topics and
// subscriptions. It follows Pulsar's rules and adds length limits, since names become metadata keys.
package names

import (
	"cmp"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Limits, in bytes.
const (
	maxName         = 255
	maxTopic        = 1024 // without the partition suffix, so that every partition of a valid name is valid
	maxSubscription = 1024
)

// Check says why name cannot be that of a region, node, tenant or namespace. Kind is one of those
// words, and appears in the sentence.
func Check(kind, name string) error {
	switch {
	case name == "":
		return fmt.Errorf("the %s name is empty", kind)
	case len(name) > maxName:
		return tooLong(kind, name, maxName)
	case name == "." || name == "..":
		return fmt.Errorf("the %s name %q is not allowed: it cannot be part of a URL", kind, name)
	case kind == "region" && isGlobal(name):
		return fmt.Errorf("the region name %q is reserved: topic names use it to mean every region", name)
	}
	for _, r := range name {
		if !plain(r) {
			return fmt.Errorf("the %s name %s contains %q: use only letters, digits and any of \"-_=:.\"", kind, quote(name), r)
		}
	}
	return nil
}

func CheckSubscription(name string) error {
	return checkText("subscription", name, maxSubscription)
}

// Namespace names a group of topics that share policies. One with a Region is pinned to that region, and
// has nothing to do with the ordinary namespace of the same Name.
type Namespace struct{ Tenant, Region, Name string }

// ParseNamespace reads "tenant/namespace", or the older "tenant/region/namespace". The region "global"
// means the ordinary namespace.
func ParseNamespace(name string) (Namespace, error) {
	parts := strings.SplitN(name, "/", 4)
	if len(parts) != 2 && len(parts) != 3 {
		return Namespace{}, fmt.Errorf("the namespace name %s is not of the form tenant/namespace", quote(name))
	}
	return namespaceOf(parts)
}

// namespaceOf takes two or three parts.
func namespaceOf(parts []string) (Namespace, error) {
	n := Namespace{Tenant: parts[0], Name: parts[len(parts)-1]}
	err := cmp.Or(Check("tenant", n.Tenant), Check("namespace", n.Name))
	if len(parts) == 3 && !isGlobal(parts[1]) {
		n.Region, err = parts[1], cmp.Or(err, Check("region", parts[1]))
	}
	if err != nil {
		return Namespace{}, err
	}
	return n, nil
}

// String returns "tenant/namespace" or "tenant/region/namespace". One name can thus begin with another and
// a slash, so a listing by prefix must check the namespace of what it finds.
func (n Namespace) String() string { return n.joined("/") }

// Path returns the name as the admin API's v2 routes take it: in two segments, pinned or not.
func (n Namespace) Path() string { return n.joined("%2F") }

func (n Namespace) joined(afterRegion string) string {
	if n.Region == "" {
		return n.Tenant + "/" + n.Name
	}
	return n.Tenant + "/" + n.Region + afterRegion + n.Name
}

// checkText is the rule for names that may be any printable text.
func checkText(kind, name string, limit int) error {
	switch {
	case strings.TrimSpace(name) == "":
		return fmt.Errorf("the %s name is empty", kind)
	case len(name) > limit:
		return tooLong(kind, name, limit)
	case !utf8.ValidString(name):
		return fmt.Errorf("the %s name %s is not valid UTF-8", kind, quote(name))
	case strings.ContainsFunc(name, unicode.IsControl):
		return fmt.Errorf("the %s name %s contains a control character", kind, quote(name))
	}
	return nil
}

func plain(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || strings.ContainsRune("-_=:.", r)
}

func isGlobal(name string) bool { return strings.EqualFold(name, "global") }

func tooLong(kind, name string, limit int) error {
	return fmt.Errorf("the %s name %s is %d bytes long; the limit is %d", kind, quote(name), len(name), limit)
}

// quote keeps a huge name from making a huge error.
func quote(name string) string {
	const shown = 120
	if utf8.RuneCountInString(name) > shown {
		return fmt.Sprintf("%.*q...", shown, name)
	}
	return strconv.Quote(name)
}

// Escape returns a name as one segment of an admin path, where a bare "+" could be read as a space.
func Escape(name string) string { return strings.ReplaceAll(url.PathEscape(name), "+", "%2B") }

const (
	persistent      = "persistent"
	nonPersistent   = "non-persistent"
	partitionSuffix = "-partition-"
)

// Topic is a topic's name in its one normal form, so equal names compare equal.
type Topic struct {
	Persistent bool
	Namespace  Namespace
	Local      string
}

// ParseTopic reads a full name, or one of the short forms "topic" (in public/default) and
// "tenant/namespace/topic". As in [ParseNamespace], a region may follow the tenant.
func ParseTopic(name string) (Topic, error) {
	domain, path, full := strings.Cut(name, "://")
	if !full {
		domain, path = persistent, name
		if !strings.Contains(name, "/") {
			path = "public/default/" + name
		}
	}
	if domain != persistent && domain != nonPersistent {
		return Topic{}, fmt.Errorf("the topic name %s must start with persistent:// or non-persistent://", quote(name))
	}
	parts := strings.SplitN(path, "/", 4)
	if len(parts) < 3 {
		return Topic{}, fmt.Errorf("the topic name %s is not of the form %s://tenant/namespace/topic", quote(name), domain)
	}
	local := len(parts) - 1
	return checkedTopic(domain, parts[:local], parts[local])
}

// TopicOfLog is the inverse of [Topic.LogName].
func TopicOfLog(logName string) (Topic, error) {
	parts := strings.SplitN(logName, "/", 5)
	domain := len(parts) - 2
	if len(parts) < 4 || (parts[domain] != persistent && parts[domain] != nonPersistent) {
		return Topic{}, fmt.Errorf("the log name %s is not of the form tenant/namespace/persistent/topic", quote(logName))
	}
	return checkedTopic(parts[domain], parts[:domain], parts[domain+1])
}

func checkedTopic(domain string, namespace []string, local string) (Topic, error) {
	ns, err := namespaceOf(namespace)
	if err != nil {
		return Topic{}, err
	}
	t := Topic{Persistent: domain == persistent, Namespace: ns, Local: local}
	parent, _ := t.Partition()
	if err := checkText("topic", parent.Local, maxTopic); err != nil {
		return Topic{}, err
	}
	if strings.Contains(local, "/") {
		return Topic{}, fmt.Errorf("the topic name %s contains a slash", quote(local))
	}
	return t, nil
}

func (t Topic) Domain() string {
	if t.Persistent {
		return persistent
	}
	return nonPersistent
}

// String returns the full name.
func (t Topic) String() string { return t.Under(t.Namespace.String()) }

// Under returns the full name with its namespace written as given. A client that has "global" in its
// pattern matches only the names that have it too.
func (t Topic) Under(namespace string) string { return t.Domain() + "://" + namespace + "/" + t.Local }

// Path returns the name as the admin API's v2 routes take it.
func (t Topic) Path() string { return t.Domain() + "/" + t.Namespace.Path() + "/" + Escape(t.Local) }

// LogName returns the name of the topic's log: tenant/namespace/persistent/topic, with any region after the tenant.
func (t Topic) LogName() string {
	return t.Namespace.String() + "/" + t.Domain() + "/" + t.Local
}

// Partition returns the partitioned topic that t is a partition of, and its index there.
// For any other topic it returns t and -1.
func (t Topic) Partition() (parent Topic, index int) {
	at := strings.LastIndex(t.Local, partitionSuffix)
	if at <= 0 {
		return t, -1
	}
	digits := t.Local[at+len(partitionSuffix):]
	n, err := strconv.ParseUint(digits, 10, 31)
	// Only the form that WithPartition writes counts, or two names would mean one partition.
	if err != nil || strconv.FormatUint(n, 10) != digits {
		return t, -1
	}
	t.Local = t.Local[:at]
	return t, int(n)
}

func (t Topic) WithPartition(i int) Topic {
	t.Local += partitionSuffix + strconv.Itoa(i)
	return t
}
