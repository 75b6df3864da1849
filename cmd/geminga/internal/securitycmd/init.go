// Package securitycmd has the commands that make keys, certificates and tokens: init, certs and tokens. They work on
// files alone, and only `certs renew` replaces one.
package securitycmd

import (
	"bytes"
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/template"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/config"
)

const (
	defaultInitDir  = "geminga-deployment"
	authorityFolder = "authority"
	adminFolder     = "admin"
	adminRole       = "admin"
	nodeConfigFile  = "geminga.yaml"
	tokenKeyFile    = "token-public.pem"

	maxInitNodes = 15
	// maxListedHosts keeps a region's URLs within what the catalog takes. One that answers is enough.
	maxListedHosts = 5
)

//go:embed init.yaml.tmpl
var nodeConfig string

type deploymentPlan struct {
	dir, dataDir  string
	validFor      time.Duration
	balancerHosts []string
	regions       []plannedRegion
}

type plannedRegion struct {
	Name  string
	Nodes []config.Node
}

func Init() *cobra.Command {
	var deployment deploymentPlan
	var ports [4][]int
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Write a secured deployment",
		Long: `Write the configuration, certificates and keys of a secured deployment: a folder for each node,
one with an admin's token, and one with the keys that sign certificates and tokens. Nothing is overwritten.

--hosts and the port flags take one value for all nodes, or one for each, region by region.
Nodes that share a host count up from a single port.`,
		Example: `  geminga init
  geminga init --hosts us.example.org,eu.example.org,ap.example.org --front pulsar.example.org --data-dir /var/lib/geminga
  geminga init --regions east,west --nodes 3 --hosts 10.0.0.1,10.0.0.2,10.0.0.3,10.1.0.1,10.1.0.2,10.1.0.3`,
		Args: cli.NoArguments,
	}
	flags := cmd.Flags()
	flags.StringVar(&deployment.dir, "dir", defaultInitDir, "`folder` to write to")
	flags.StringVar(&deployment.dataDir, "data-dir", "", "`folder` in which each node makes its data folder (default DIR/data)")
	regions := flags.String("regions", "us-west,eu-central,ap-south", "the regions' `names`")
	nodes := flags.Int("nodes", 1, "nodes in each region: 1, or 3 and more")
	hosts := flags.StringSlice("hosts", []string{"127.0.0.1"}, "the nodes' `names` or IP addresses")
	registerFrontFlag(cmd, &deployment.balancerHosts)
	for i, listener := range initPortFlags {
		flags.IntSliceVar(&ports[i], listener.flag, []int{listener.port}, "`ports` for "+listener.purpose)
	}
	flags.Var(cli.Duration(&deployment.validFor, year), "valid-for", "how long the nodes' certificates and the admin's token are valid")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		names, err := cli.ParseRegions("--regions", *regions)
		if err != nil {
			return err
		}
		if err := deployment.plan(names, *nodes, *hosts, ports); err != nil {
			return cli.Usage(err)
		}
		files, err := deployment.files()
		if err != nil {
			return err
		}
		if err := createFiles(files...); err != nil {
			return err
		}
		_, err = fmt.Fprint(cmd.OutOrStdout(), deployment.nextSteps())
		return err
	}
	return cmd
}

var initPortFlags = [4]struct {
	flag, purpose string
	port          int
}{
	{"pulsar-port", "clients", 6651}, {"https-port", "the admin API", 8443},
	{"node-port", "the other nodes of a region", 6660}, {"geo-port", "other regions", 6670},
}

// plan gives every node its name and addresses.
func (p *deploymentPlan) plan(regions []string, nodes int, hosts []string, ports [4][]int) error {
	total := len(regions) * nodes
	switch {
	case p.dir == "":
		return fmt.Errorf("--dir must name a folder, such as %s", defaultInitDir)
	case p.validFor == 0:
		return errors.New("--valid-for must be more than 0")
	case nodes < 1 || nodes == 2 || nodes > maxInitNodes:
		return fmt.Errorf("--nodes must be 1, or from 3 to %d; two could not recover from losing either", maxInitNodes)
	case len(hosts) != 1 && len(hosts) != total:
		return fmt.Errorf("--hosts has %d values; give one, or one for each of the %d nodes", len(hosts), total)
	}
	if err := cmp.Or(checkHosts(hosts), checkNames("--front", p.balancerHosts)); err != nil {
		return err
	}
	taken, sharing := map[string]string{}, map[string]int{}
	for r, name := range regions {
		if slices.ContainsFunc(regions[:r], func(other string) bool { return strings.EqualFold(name, other) }) {
			return fmt.Errorf("--regions: the name %s comes twice", name)
		}
		region := plannedRegion{Name: name}
		for i := r * nodes; i < (r+1)*nodes; i++ {
			n := config.Node{Name: fmt.Sprintf("%s-%d", name, len(region.Nodes)+1), Host: hosts[i%len(hosts)]}
			host := strings.ToLower(n.Host)
			for d, address := range []*string{&n.PulsarTLS, &n.HTTPS, &n.Node, &n.Geo} {
				var port int
				flag := initPortFlags[d].flag
				switch len(ports[d]) {
				case 1:
					port = ports[d][0] + sharing[host]
				case total:
					port = ports[d][i]
				default:
					return fmt.Errorf("--%s has %d values; give one, or one for each of the %d nodes", flag, len(ports[d]), total)
				}
				if port < 1 || port > 65535 {
					return fmt.Errorf("--%s gives %s the port %d, which is not from 1 to 65535", flag, n.Name, port)
				}
				*address = net.JoinHostPort(host, strconv.Itoa(port))
				if other := taken[*address]; other != "" {
					return fmt.Errorf("--%s gives %s the address %s, and so does %s; choose ports further apart", flag, n.Name, *address, other)
				}
				taken[*address] = fmt.Sprintf("--%s to %s", flag, n.Name)
			}
			sharing[host]++
			region.Nodes = append(region.Nodes, n)
		}
		p.regions = append(p.regions, region)
	}
	return nil
}

// Listed returns the nodes that other regions and clients are told of.
func (r plannedRegion) Listed() []config.Node { return r.Nodes[:min(len(r.Nodes), maxListedHosts)] }

func (r plannedRegion) URLs() config.Region {
	var pulsar, https []string
	for _, n := range r.Listed() {
		pulsar, https = append(pulsar, n.PulsarTLS), append(https, n.HTTPS)
	}
	return config.Region{Pulsar: "pulsar+ssl://" + strings.Join(pulsar, ","), HTTP: "https://" + strings.Join(https, ",")}
}

func (p *deploymentPlan) files() ([]newFile, error) {
	ca, root, caErr := certs.NewAuthority("Geminga CA", max(10*year, p.validFor))
	signingKey, checkingKey, keyErr := auth.NewKeyPair("ES256")
	signer, parseErr := auth.ParsePrivateKey(signingKey)
	token, signErr := signer.Sign(auth.Claims{Role: adminRole, Expires: time.Now().Add(p.validFor)})
	dataDir, pathErr := filepath.Abs(cmp.Or(p.dataDir, filepath.Join(p.dir, "data")))
	if err := cmp.Or(caErr, keyErr, parseErr, signErr, pathErr); err != nil {
		return nil, err
	}
	files := []newFile{
		{filepath.Join(p.dir, authorityFolder, caKeyFile), root.Key, privateFileMode},
		{filepath.Join(p.dir, authorityFolder, caFile), root.Cert, publicFileMode},
		{filepath.Join(p.dir, authorityFolder, "token-private.pem"), signingKey, privateFileMode},
		{filepath.Join(p.dir, adminFolder, "token"), []byte(token + "\n"), privateFileMode},
		{filepath.Join(p.dir, adminFolder, caFile), root.Cert, publicFileMode},
	}
	layout := template.Must(template.New("").Parse(nodeConfig))
	for _, region := range p.regions {
		for _, n := range region.Nodes {
			hosts := append([]string{n.Host}, p.balancerHosts...)
			if n.Host == "localhost" || net.ParseIP(n.Host).IsLoopback() {
				hosts = append(hosts, "localhost", "127.0.0.1", "::1")
			}
			pair, err := ca.Node(region.Name, n.Name, hosts, p.validFor)
			if err != nil {
				return nil, err
			}
			var text bytes.Buffer
			if err := layout.Execute(&text, map[string]any{
				"Region": region, "Node": n.Name, "Regions": p.regions, "DataDir": filepath.Join(dataDir, n.Name), "Admin": adminRole,
			}); err != nil {
				return nil, err
			}
			dir := filepath.Join(p.dir, n.Name)
			files = append(append(files, pairFiles(dir, pair)...),
				newFile{filepath.Join(dir, nodeConfigFile), text.Bytes(), publicFileMode},
				newFile{filepath.Join(dir, caFile), root.Cert, publicFileMode},
				newFile{filepath.Join(dir, tokenKeyFile), checkingKey, publicFileMode})
		}
	}
	return files, nil
}

func (p *deploymentPlan) nextSteps() string {
	var text strings.Builder
	path := func(parts ...string) string { return cli.ShellQuote(filepath.Join(p.dir, filepath.Join(parts...))) }
	fmt.Fprintf(&text, "Wrote %s. Copy each node's folder to its host, and start it there:\n\n", path())
	for _, region := range p.regions {
		for _, n := range region.Nodes {
			fmt.Fprintf(&text, "  geminga serve --config %s  # on %s\n", path(n.Name, nodeConfigFile), n.Host)
		}
	}
	first, last := p.regions[0].Nodes[0], p.regions[len(p.regions)-1].Nodes[0]
	fmt.Fprintf(&text, `
Then, as the superuser:

  export GEMINGA_CA_FILE=%s GEMINGA_TOKEN_FILE=%s
  echo hello | geminga produce public/global/hello --url https://%s
  geminga consume public/global/hello -s demo --url https://%s

Keep %s off the nodes: its keys can make any certificate and any token.
`, path(adminFolder, caFile), path(adminFolder, "token"), first.HTTPS, last.HTTPS, path(authorityFolder))
	return text.String()
}

const (
	privateFileMode fs.FileMode = 0o600
	publicFileMode  fs.FileMode = 0o644
)

type newFile struct {
	path string
	data []byte
	mode fs.FileMode
}

// createFiles writes all the files or none, and replaces nothing. It makes the folders that they need.
func createFiles(files ...newFile) error {
	for _, f := range files {
		if _, err := os.Lstat(f.path); err == nil {
			return fmt.Errorf("%s exists already, and is not overwritten", f.path)
		}
	}
	for i, f := range files {
		if err := f.create(); err != nil {
			for _, made := range files[:i] {
				_ = os.Remove(made.path)
			}
			return err
		}
	}
	return nil
}

func (f newFile) create() error {
	if err := os.MkdirAll(filepath.Dir(f.path), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, f.mode)
	if err != nil {
		return err
	}
	_, err = file.Write(f.data)
	if err = cmp.Or(err, file.Sync(), file.Close()); err != nil {
		return errors.Join(err, os.Remove(f.path))
	}
	return nil
}

// replaceFiles writes every file in full before it puts any in the place of its former self.
func replaceFiles(files ...newFile) error {
	drafts := make([]newFile, len(files))
	for i, f := range files {
		drafts[i] = newFile{f.path + ".new", f.data, f.mode}
	}
	if err := createFiles(drafts...); err != nil {
		return err
	}
	for i, f := range files {
		if err := os.Rename(drafts[i].path, f.path); err != nil {
			return err
		}
	}
	return nil
}
