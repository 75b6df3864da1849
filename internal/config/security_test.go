package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const (
	withTLS  = "tls: {cert: c, key: k, ca: a}\n"
	withAuth = "auth: {passwordFile: p}\n"
	offHost  = "nodes: [{name: n, host: h}]\n"
)

func TestWhichListenersOpen(t *testing.T) {
	for text, want := range map[string]Addresses{
		withTLS: {PulsarTLS: "127.0.0.1:6651", HTTPS: "127.0.0.1:8443"},
		withTLS + "listen: {http: 'localhost:1'}":                                            {PulsarTLS: "127.0.0.1:6651", HTTPS: "127.0.0.1:8443", HTTP: "localhost:1"},
		"tls: {clients: {cert: c, key: k}}\nlisten: {pulsar: 'localhost:1', pulsarTLS: OFF}": {Pulsar: "localhost:1", HTTPS: "127.0.0.1:8443"},
		withTLS + withAuth + offHost:                                                         {PulsarTLS: "h:6651", HTTPS: "h:8443"},
		withTLS + withAuth + offHost + "listen: {http: 'localhost:1'}":                       {PulsarTLS: "h:6651", HTTPS: "h:8443", HTTP: "localhost:1"},
		withTLS + "insecure: true\nnodes: [{name: n, host: h, http: 80, https: off}]":        {PulsarTLS: "h:6651", HTTP: "h:80"},
	} {
		c, err := load(t, minimal+text, Sources{})
		c.Listen.Node, c.Listen.Geo = "", ""
		if err != nil || c.Listen != want {
			t.Errorf("%s\ngot %+v, %v", text, c.Listen, err)
		}
	}
}

func TestUnsafeOrIdleSettingsAreRefusedWithoutTheirSecrets(t *testing.T) {
	for text, want := range map[string]string{
		offHost:            "without authentication",
		withTLS + offHost:  "without authentication",
		withAuth + offHost: "without TLS; set tls.cert",
		withAuth + offHost + "tls: {clients: {cert: c, key: k}}":         "listen.node is h:6660, where other machines could connect without TLS",
		withTLS + withAuth + "nodes: [{name: n, host: h, pulsar: 6650}]": "without TLS; set it to off",
		"listen: {https: 'localhost:1'}":                                 "the https listener needs a certificate",
		"listen: {pulsar: off}":                                          "neither is on",
		"tls: {cert: c, key: k}":                                         "tls.cert needs tls.ca",
		"tls: {cert: c, ca: a, key: '-----BEGIN hunter2'}":               "tls.key takes the path of a file",
		"auth: {tokens: {secretFile: 'data:;base64,hunter2'}}":           "paths of files",
		"auth: {clientCertificates: true}":                               "needs TLS",
		"auth: {superusers: [admin]}":                                    "nothing tells who has them",
		"tls: {clients: {ca: a}}":                                        "has no effect",
		"external: {etcd: 'https://me:hunter2@e:1'}":                     "go in external.etcdUser",
		"external: {etcd: 'https://e:1, http://f:1'}":                    "all http or all https",
		"external: {etcd: 'http://e:1', etcdTLS: {ca: a}}":               "has no effect",
		"external: {etcd: 'http://e:1', etcdUser: me}":                   "needs external.etcdPasswordFile",
		withTLS + "external: {etcd: 'http://e:1'}":                       "unencrypted; write https://",
		withTLS + "external: {nats: 'nats://me:hunter2@n:1'}":            "unencrypted; write tls://",
		withTLS + "regions: [{name: east, geo: 'nats://hunter2@n:1'}]":   "unencrypted; write tls://",
		"external: {nats: 'nats://n:1', natsTLS: {ca: a}}":               "has no effect",
	} {
		if _, err := load(t, minimal+text, Sources{}); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s\ngot %v, want %q", text, err, want)
		}
	}
}

func TestFilesAreFoundBesideTheConfiguration(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "node.yaml")
	if err := os.WriteFile(path, []byte(minimal+withAuth+"tls: {cert: c, key: k, ca: /a}"), 0o600); err != nil {
		t.Fatal(err)
	}
	c, err := Load(Default(), Sources{File: path, Environment: []string{"GEMINGA_TLS_KEY=here"}})
	if err != nil || c.TLS.Cert != filepath.Join(dir, "c") || c.TLS.Key != "here" || c.TLS.CA != "/a" || c.Auth.PasswordFile != filepath.Join(dir, "p") {
		t.Errorf("got %+v and %+v, %v", c.TLS, c.Auth, err)
	}
}
