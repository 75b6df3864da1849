package main

import (
	"crypto/tls"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/config"
)

const defaultInitDir, nodeConfigFile, certFile, keyFile = "geminga-deployment", "geminga.yaml", "cert.pem", "key.pem"

// expect runs a command line, checks its exit code and that it says the words, and returns what it said.
func expect(t *testing.T, line string, code int, words string) string {
	t.Helper()
	var output strings.Builder
	root := rootCommand()
	root.SetArgs(strings.Fields(line))
	root.SetOut(&output)
	root.SetErr(&output)
	if got := execute(t.Context(), root); got != code || !strings.Contains(output.String(), words) || strings.Contains(output.String(), "hunter2") {
		t.Errorf("geminga %s: exit %d with %q, want %d with %q", line, got, output.String(), code, words)
	}
	return strings.TrimSpace(output.String())
}

func TestInitWritesWhatNodesAcceptOffLoopback(t *testing.T) {
	t.Chdir(t.TempDir())
	expect(t, "init --regions no,007 --nodes 3 --hosts a.example,a.example,2001:db8::1,10.0.0.1,10.0.0.2,10.0.0.3", 0, "007-3/geminga.yaml")
	for node, want := range map[string]string{"no-1": "a.example:6651", "no-2": "a.example:6652", "no-3": "[2001:db8::1]:6651", "007-1": "10.0.0.1:6651"} {
		c, err := config.Load(config.Default(), config.Sources{File: filepath.Join(defaultInitDir, node, nodeConfigFile)})
		if err != nil || c.Insecure || c.Listen.PulsarTLS != want || c.Listen.Pulsar+c.Listen.HTTP != "" {
			t.Errorf("%s listens on %+v: %v", node, c.Listen, err)
		}
	}
	_ = filepath.WalkDir(defaultInitDir, func(path string, entry fs.DirEntry, _ error) error {
		info, _ := entry.Info()
		text, _ := os.ReadFile(path)
		if (entry.IsDir() || entry.Name() == "token" || strings.Contains(string(text), "PRIVATE KEY")) && info.Mode()&0o077 != 0 {
			t.Errorf("%s has the mode %v", path, info.Mode())
		}
		return nil
	})
	expect(t, "init", 1, "exists already")
	if _, err := os.Stat(filepath.Join(defaultInitDir, "us-west-1")); err == nil {
		t.Error("a refused init wrote something")
	}

	expect(t, "certs client billing -o billing", 0, "")
	expect(t, "certs client billing -o billing", 1, "exists already")
	expect(t, "certs node c-1 --region c --hosts c.example -o c-1", 0, "")
	expect(t, "certs renew billing c-1", 0, "")
	expect(t, "certs node c-2 --region c -o c-2", 2, "--hosts is empty")
	for flags, want := range map[string]string{
		"--nodes 2": "--nodes must be 1", "--hosts a,b": "one for each of the 3 nodes", "--hosts 0.0.0.0": "is not a host's name",
		"--hosts https://a": "without a scheme", "--regions a,A": "comes twice", "--https-port 6652": "further apart", "--geo-port 65535": "not from 1 to 65535",
	} {
		expect(t, "init --dir other "+flags, 2, want)
	}
}

func TestCertificatesNameAFrontAddress(t *testing.T) {
	t.Chdir(t.TempDir())
	names := func(folder string, hosts ...string) {
		t.Helper()
		pair, err := tls.LoadX509KeyPair(filepath.Join(folder, certFile), filepath.Join(folder, keyFile))
		if err != nil {
			t.Fatal(err)
		}
		for _, host := range hosts {
			if err := pair.Leaf.VerifyHostname(host); err != nil {
				t.Errorf("%s: %v", folder, err)
			}
		}
	}
	expect(t, "init --regions a,b --hosts a.example,b.example --front pulsar.example,10.0.0.9", 0, "")
	a := filepath.Join(defaultInitDir, "a-1")
	names(a, "a.example", "pulsar.example", "10.0.0.9")
	names(filepath.Join(defaultInitDir, "b-1"), "b.example", "pulsar.example", "10.0.0.9")
	expect(t, "certs node c-1 --region c --hosts c.example --front pulsar.example -o c-1", 0, "")
	names("c-1", "c.example", "pulsar.example")
	expect(t, "certs renew --front new.example "+a, 0, "")
	names(a, "a.example", "pulsar.example", "10.0.0.9", "new.example")
	expect(t, "certs renew --front b.region.geminga.internal "+a, 1, "names 2 regions")
	expect(t, "init --dir other --front pulsar.example:6651", 2, "--front")
}

func TestTokens(t *testing.T) {
	t.Chdir(t.TempDir())
	expect(t, "tokens create-secret-key -o secret", 0, "")
	expect(t, "tokens create-secret-key -o secret", 1, "exists already")
	expect(t, "tokens create-key-pair -a ES256 --output-private-key private --output-public-key public", 0, "")
	shared := expect(t, "tokens create --secret-key file:secret -s billing -e 1y", 0, "ey")
	signed := expect(t, "tokens create --private-key private -s audit", 0, "ey")
	expect(t, "tokens show "+shared, 0, `"exp":`)
	expect(t, "tokens validate --secret-key secret "+shared, 0, `"sub":"billing"`)
	expect(t, "tokens validate --public-key public "+signed, 0, `"sub":"audit"`)
	expect(t, "tokens validate --public-key public "+shared, 1, "not signed by a key")
	expect(t, "tokens create --secret-key data:;base64,hunter2 -s a", 1, "must name a file")
	expect(t, "tokens create --secret-key secret", 2, "--subject")
	expect(t, "tokens show", 2, "takes one token")
	expect(t, "tokens make", 2, "has no verb")
	expect(t, "produce t --token-file hunter2", 1, "cannot read the file that --token-file names")
}
