// Package geoaddr reads the address of a region's NATS server, which may hold credentials.
package geoaddr

import (
	"cmp"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
)

const defaultPort = "4222"

// Address is a checked address. Printing it never shows its credentials.
type Address struct {
	hostPort, url, public string
}

// Parse takes host:port, or a nats:// or tls:// URL with an optional user:password or token.
func Parse(text string) (Address, error) {
	full, isURL := text, strings.Contains(text, "://")
	if !isURL {
		full = "nats://" + text
	}
	// The error of url.Parse would quote the credentials.
	if u, err := url.Parse(full); err == nil && (u.Scheme == "nats" || u.Scheme == "tls") {
		port := u.Port()
		if isURL {
			port = cmp.Or(port, defaultPort)
		}
		_, err := strconv.ParseUint(port, 10, 16)
		bare := strings.Trim(u.Path, "/") == "" && !strings.ContainsAny(text, "?#") && !strings.ContainsAny(u.Hostname(), "[]")
		if err == nil && bare && (u.Hostname() != "" || !isURL) && (u.User == nil || isURL) {
			u.Host, u.Path = net.JoinHostPort(u.Hostname(), port), ""
			return Address{hostPort: u.Host, url: u.String(), public: Public(text)}, nil
		}
	}
	return Address{}, fmt.Errorf("%.200q is neither host:port nor a URL such as nats://host:4222", Public(text))
}

func ParseAll(texts []string) ([]Address, error) {
	addresses := make([]Address, len(texts))
	for i, text := range texts {
		var err error
		addresses[i], err = Parse(text)
		if err != nil {
			return nil, err
		}
	}
	return addresses, nil
}

// Public returns an address without its credentials. It need not be a valid one.
func Public(text string) string {
	at := strings.LastIndexByte(text, '@')
	if at < 0 {
		return text
	}
	if scheme, _, found := strings.Cut(text[:at], "://"); found && !strings.ContainsAny(scheme, ":@") {
		return scheme + "://" + text[at+1:]
	}
	return text[at+1:]
}

func (a Address) HostPort() string { return a.hostPort }

func (a Address) Host() string {
	host, _, _ := net.SplitHostPort(a.hostPort)
	return host
}

// IsURL tells the address of an external NATS from the host:port of a broker.
func (a Address) IsURL() bool { return strings.Contains(a.public, "://") }

func (a Address) IsTLS() bool { return strings.HasPrefix(a.url, "tls://") }

// URL returns the address for a NATS client, credentials included.
func (a Address) URL() string { return a.url }

func (a Address) String() string { return a.public }
