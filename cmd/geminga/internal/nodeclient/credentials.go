package nodeclient

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/spf13/pflag"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
)

// credentials holds the flags with which a command proves who runs it, and checks the node.
type credentials struct {
	token, tokenFile   string
	user, passwordFile string
	ca, cert, key      string

	password string
	tls      *tls.Config // nil until they are loaded
}

func (c *credentials) register(flags *pflag.FlagSet) {
	flags.StringVar(&c.token, "token", "", "authentication `token` (default $GEMINGA_TOKEN)")
	flags.StringVar(&c.tokenFile, "token-file", "", "`file` that holds the token (default $GEMINGA_TOKEN_FILE)")
	flags.StringVar(&c.user, "user", "", "`name` to sign in with, in place of a token")
	flags.StringVar(&c.passwordFile, "password-file", "", "`file` that holds the password of --user")
	flags.StringVar(&c.ca, "tls-ca", "", "PEM `file` of the authorities to trust (default $GEMINGA_CA_FILE, or the system's)")
	flags.StringVar(&c.cert, "tls-cert", "", "PEM `file` of a client certificate")
	flags.StringVar(&c.key, "tls-key", "", "PEM `file` of its key")
}

// load reads the files that the flags name, once.
func (c *credentials) load() (err error) {
	switch {
	case c.tls != nil:
		return nil
	case (c.cert == "") != (c.key == ""):
		return cli.Usagef("--tls-cert and --tls-key go together")
	case (c.user == "") != (c.passwordFile == ""):
		return cli.Usagef("--user and --password-file go together")
	case cli.CountNonEmpty(c.token, c.tokenFile, c.user) > 1:
		return cli.Usagef("give only one of --token, --token-file and --user")
	case cli.CountNonEmpty(c.token, c.tokenFile, c.user, c.cert) == 0:
		c.token = os.Getenv("GEMINGA_TOKEN")
		if c.token == "" {
			c.tokenFile = os.Getenv("GEMINGA_TOKEN_FILE")
		}
	}
	if c.tokenFile != "" {
		c.token, err = cli.ReadSecretFile("--token-file", c.tokenFile)
	} else if c.user != "" {
		c.password, err = cli.ReadSecretFile("--password-file", c.passwordFile)
	}
	if err != nil {
		return err
	}
	c.token = strings.TrimSpace(c.token)
	config := new(tls.Config)
	if ca := cmp.Or(c.ca, os.Getenv("GEMINGA_CA_FILE")); ca != "" {
		text, err := os.ReadFile(ca)
		if err != nil {
			return fmt.Errorf("--tls-ca: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(text) {
			return fmt.Errorf("--tls-ca: %s holds no certificate in PEM form", ca)
		}
	}
	if c.cert != "" {
		pair, err := tls.LoadX509KeyPair(c.cert, c.key)
		if err != nil {
			return fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	c.tls = config
	return nil
}

// Send makes a request with the credentials.
func (c *credentials) Send(request *http.Request) (*http.Response, error) {
	if err := c.load(); err != nil {
		return nil, &url.Error{Op: request.Method, URL: request.URL.String(), Err: err}
	}
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	} else if c.user != "" {
		request.SetBasicAuth(c.user, c.password)
	}
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: c.tls, DisableKeepAlives: true}
	return (&http.Client{Transport: transport}).Do(request)
}

// connectAuth returns the credentials, once loaded, as the binary protocol carries them.
func (c *credentials) connectAuth() (method *string, secret []byte) {
	switch {
	case c.token != "":
		return new("token"), []byte(c.token)
	case c.user != "":
		return new("basic"), []byte(c.user + ":" + c.password)
	case c.cert != "":
		return new("tls"), nil
	}
	return nil, nil
}

// Apply gives the credentials, once loaded, to a client.
func (c *credentials) Apply(options *pulsar.ClientOptions) (err error) {
	// The client's lookups over HTTPS heed only the settings that name files.
	// It checks each node's name anyway. With TLSValidateHostname, it would want the name in --url of every node.
	options.TLSTrustCertsFilePath = cmp.Or(c.ca, os.Getenv("GEMINGA_CA_FILE"))
	options.TLSCertificateFile, options.TLSKeyFilePath = c.cert, c.key
	switch {
	case c.token != "":
		options.Authentication = pulsar.NewAuthenticationToken(c.token)
	case c.user != "":
		options.Authentication, err = pulsar.NewAuthenticationBasic(c.user, c.password)
	case c.cert != "":
		options.Authentication = pulsar.NewAuthenticationTLS(c.cert, c.key)
	}
	return err
}
