package securitycmd

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/names"
)

const (
	year = 365 * 24 * time.Hour

	caFile, caKeyFile = "ca.pem", "ca-key.pem"
	certFile, keyFile = "cert.pem", "key.pem"
)

func Certs() *cobra.Command {
	var (
		region        string
		hosts, fronts []string
	)
	node := issueCommand("node NAME --region REGION --hosts HOST,...", "Make the certificate of another node",
		func(ca *certs.Authority, name string, validFor time.Duration) (certs.Pair, error) {
			if err := cmp.Or(names.Check("node", name), names.Check("region", region), checkHosts(hosts), checkNames("--front", fronts)); err != nil {
				return certs.Pair{}, cli.Usage(err)
			}
			return ca.Node(region, name, append(hosts, fronts...), validFor)
		})
	node.Flags().StringVar(&region, "region", "", "the node's `region`")
	node.Flags().StringSliceVar(&hosts, "hosts", nil, "`names` and IP addresses at which clients reach it")
	registerFrontFlag(node, &fronts)

	client := issueCommand("client ROLE", "Make a client's certificate", func(ca *certs.Authority, role string, validFor time.Duration) (certs.Pair, error) {
		if err := auth.CheckRole(role); err != nil {
			return certs.Pair{}, cli.Usage(err)
		}
		return ca.Client(role, validFor)
	})
	return cli.Group(&cobra.Command{
		Use:   "certs",
		Args:  refuseUnknownVerb,
		Short: "Make and renew certificates with the CA that init wrote",
		Example: `  geminga certs renew geminga-deployment/us-west-1
  geminga certs node sa-east-1 --region sa-east --hosts 10.3.0.1 --output sa-east-1
  geminga certs client billing --output billing`,
	}, node, client, renewCommand())
}

type signingFlags struct {
	dir      string
	validFor time.Duration
}

func newSigningFlags(cmd *cobra.Command) *signingFlags {
	s := new(signingFlags)
	cmd.Flags().StringVar(&s.dir, "authority", filepath.Join(defaultInitDir, authorityFolder), "`folder` of "+caFile+" and "+caKeyFile)
	cmd.Flags().Var(cli.Duration(&s.validFor, year), "valid-for", "how long a certificate is valid")
	return s
}

func (s *signingFlags) open() (*certs.Authority, error) {
	if s.validFor == 0 {
		return nil, cli.Usagef("--valid-for must be more than 0")
	}
	ca, err := certs.LoadAuthority(filepath.Join(s.dir, caFile), filepath.Join(s.dir, caKeyFile))
	if err != nil {
		return nil, fmt.Errorf("--authority: %w", err)
	}
	return ca, nil
}

func pairFiles(dir string, pair certs.Pair) []newFile {
	return []newFile{{filepath.Join(dir, keyFile), pair.Key, privateFileMode}, {filepath.Join(dir, certFile), pair.Cert, publicFileMode}}
}

func issueCommand(use, short string, issue func(ca *certs.Authority, name string, validFor time.Duration) (certs.Pair, error)) *cobra.Command {
	cmd := &cobra.Command{
		Use:   use + " --output FOLDER",
		Short: short,
	}
	s := newSigningFlags(cmd)
	output := cmd.Flags().StringP("output", "o", "", "`folder` for the new "+certFile+" and "+keyFile+", and a copy of "+caFile)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 || *output == "" {
			return cli.Usagef("write geminga certs %s", cmd.Use)
		}
		ca, err := s.open()
		if err != nil {
			return err
		}
		pair, err := issue(ca, args[0], s.validFor)
		if err != nil {
			return err
		}
		files := pairFiles(*output, pair)
		// A folder that has the authorities already may trust more than this one.
		if _, err := os.Stat(filepath.Join(*output, caFile)); err != nil {
			root, err := os.ReadFile(filepath.Join(s.dir, caFile))
			if err != nil {
				return err
			}
			files = append(files, newFile{filepath.Join(*output, caFile), root, publicFileMode})
		}
		return createFiles(files...)
	}
	return cmd
}

func renewCommand() *cobra.Command {
	var fronts []string
	cmd := &cobra.Command{
		Use:   "renew FOLDER...",
		Short: "Replace the " + certFile + " and " + keyFile + " in folders, keeping their names",
	}
	s := newSigningFlags(cmd)
	registerFrontFlag(cmd, &fronts)
	cmd.RunE = func(_ *cobra.Command, folders []string) error {
		if len(folders) == 0 {
			return cli.Usagef("renew takes the folders of nodes or clients; see `geminga certs renew --help`")
		}
		if err := checkNames("--front", fronts); err != nil {
			return cli.Usage(err)
		}
		ca, err := s.open()
		if err != nil {
			return err
		}
		var files []newFile
		for _, folder := range folders {
			pair, err := ca.Renew(filepath.Join(folder, certFile), s.validFor, fronts...)
			if err != nil {
				return err
			}
			files = append(files, pairFiles(folder, pair)...)
		}
		return replaceFiles(files...)
	}
	return cmd
}

func registerFrontFlag(cmd *cobra.Command, fronts *[]string) {
	cmd.Flags().StringSliceVar(fronts, "front", nil, "`names` or IP addresses of balancers in front of the nodes, to add to each node's certificate")
}

var hostName = regexp.MustCompile(`^\w[\w-]*(\.\w[\w-]*)*$`)

func checkHosts(hosts []string) error {
	if len(hosts) == 0 {
		return errors.New("--hosts is empty")
	}
	return checkNames("--hosts", hosts)
}

func checkNames(flag string, hosts []string) error {
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip.IsUnspecified() || (ip == nil && !hostName.MatchString(host)) {
			return fmt.Errorf("%s: %q is not a host's name or IP address; write it without a scheme or port", flag, host)
		}
	}
	return nil
}
